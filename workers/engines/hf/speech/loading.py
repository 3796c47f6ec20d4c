"""Loads a Whisper checkpoint with transformers."""

import logging
import sys
from typing import Any

import transformers

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.weights import fetch_weights
from corral.protocol.wire import SAMPLE_RATE, WINDOW_SECONDS
from corral.settings import WorkerSettings
from corral.workers.engines.device import choose_device, choose_dtype, use_device
from corral.workers.engines.hf.models.checks import check_transcriber

log = logging.getLogger(__name__)


class WhisperLoader:
    """Loads one checkpoint. Creating it refuses all that is known to fail without the weights."""

    def __init__(self, checkpoint: Checkpoint, settings: WorkerSettings) -> None:
        self._checkpoint = checkpoint
        self._config = check_transcriber(checkpoint, settings.profile)
        self._device = choose_device(settings.engine.device)
        self._dtype = choose_dtype(settings.engine.dtype, self._device, self._config.dtype)
        with checkpoint.explaining_failures("feature extractor"):
            self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        rate, seconds = self.extractor.sampling_rate, self.extractor.chunk_length
        if (rate, seconds) != (SAMPLE_RATE, WINDOW_SECONDS):
            raise SetupError(
                f"{checkpoint.model} takes {seconds} seconds at {rate} Hz. Corral serves models "
                f"that take {WINDOW_SECONDS} seconds at {SAMPLE_RATE} Hz, as Whisper does."
            )

    def load(self) -> Any:
        checkpoint = self._checkpoint
        use_device(self._device)
        fetch_weights(checkpoint)
        log.info("Loading %s on %s", checkpoint.model, self._device)
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        loader: Any = transformers.WhisperForConditionalGeneration
        with checkpoint.explaining_failures("weights"):
            model, report = loader.from_pretrained(
                checkpoint.folder,
                config=self._config,
                dtype=self._dtype,
                device_map={"": self._device},
                use_kernels=False,  # They would be code from the hub.
                output_loading_info=True,
            )
        if missing := report["missing_keys"]:  # transformers fills them with random numbers.
            raise SetupError(
                f"{checkpoint.model} lacks {len(missing)} weights, such as {min(missing)}. "
                "Check that it is a complete Whisper model."
            )
        return model.eval().requires_grad_(False)
