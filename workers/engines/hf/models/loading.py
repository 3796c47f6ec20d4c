"""Loads a text generator with transformers."""

import copy
import logging
import sys
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import modeling_utils

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.processor import processor_files
from corral.model.weights import fetch_weights, find_weights
from corral.settings import EngineSettings, WorkerSettings
from corral.workers.engines.device import choose_device, choose_dtype, free_bytes, gigabytes
from corral.workers.engines.hf.models.checks import check_generator
from corral.workers.engines.hf.models.modules import drop_vision
from corral.workers.engines.hf.models.quantization import prepare_quantization, stays_quantized
from corral.workers.engines.hf.options import HfOptions

log = logging.getLogger(__name__)


class ModelLoader:
    """Loads one checkpoint. Creating it refuses all that is known to fail without the weights."""

    def __init__(self, checkpoint: Checkpoint, settings: WorkerSettings) -> None:
        self._checkpoint = checkpoint
        self._trust = settings.profile.trust_remote_code
        self.device = _choose_device(settings.engine)
        self._config, auto_classes = check_generator(checkpoint, settings.profile)
        self._text_only = HfOptions.parse(settings.engine.engine_arg).language_model_only
        self.with_vision = bool(processor_files(checkpoint)) and not self._text_only
        """Whether the model is to see. That ends if the weights for it prove to be missing."""
        self._auto_class = getattr(transformers, auto_classes[-1 if self.with_vision else 0])
        self._dtype = choose_dtype(settings.engine.dtype, self.device, self._config.dtype)
        self._quantization = prepare_quantization(
            checkpoint, self._config, self.device, trust_remote_code=self._trust
        )
        with self._checkpoint.explaining_failures("weights"):
            self._check_room()

    def load(self) -> Any:
        """Fetch the weights, and load them onto the device."""
        fetch_weights(self._checkpoint)
        log.info("Loading %s on %s as %s", self._checkpoint.model, self.device, _name(self._dtype))
        # transformers would put all weights into one block of a GPU's memory, which could not give
        # back the place of those that fused layers join.
        in_own_blocks = mock.patch.object(
            modeling_utils, "caching_allocator_warmup", lambda *_: None
        )
        with self._checkpoint.explaining_failures("weights"), in_own_blocks:
            return self._from_pretrained(device_map={"": self.device})

    def check_tensors(self) -> None:
        """Refuse files whose tensors have the wrong names or shapes. Their values are not read."""
        # A quantizer computes with the values as it loads them.
        if not self._quantization:
            with self._checkpoint.explaining_failures("weights"):
                self._from_pretrained(device_map="meta")

    def _from_pretrained(self, **options: Any) -> Any:
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        model, report = self._auto_class.from_pretrained(
            self._checkpoint.folder,
            config=self._config,
            dtype=self._dtype,
            trust_remote_code=self._trust,
            use_kernels=False,  # They would be code from the hub.
            output_loading_info=True,
            # So that the report names them. With an adapter it covers only the adapter's tensors.
            ignore_mismatched_sizes=not self._checkpoint.has("adapter_config.json"),
            **options,
        )
        # transformers fills these with random numbers, and the model would talk nonsense.
        missing = sorted(report["missing_keys"])
        if missing or self._text_only:
            missing = self._without_vision(model, missing)
        if missing:
            raise SetupError(
                f"{self._checkpoint.model} lacks {len(missing)} weights of a text generator, such "
                f"as {missing[0]}. Check that it is a complete causal language model."
            )
        if mismatched := sorted(report["mismatched_keys"]):
            name, stored, expected = mismatched[0]
            raise SetupError(
                f"{name} of {self._checkpoint.model} has the shape {list(stored)}, and config.json "
                f"makes it {list(expected)}. Use the config that was saved with these weights."
            )
        return model

    def _without_vision(self, model: Any, missing: list[str]) -> list[str]:
        """Drop the model's vision part, and return the weights that are still missing."""
        whole = set(model.state_dict())
        drop_vision(model)
        dropped = whole.difference(model.state_dict())
        if self.with_vision and dropped.issuperset(missing):
            log.warning("%s takes only text, as it lacks %s.", self._checkpoint.model, missing[0])
        self.with_vision = False
        return [name for name in missing if name not in dropped]

    def _check_room(self) -> None:
        if stays_quantized(self._quantization):
            needed, form, halve = find_weights(self._checkpoint).size, "it is stored", ""
        else:
            with torch.device("meta"):
                outline = self._auto_class.from_config(
                    copy.deepcopy(self._config), trust_remote_code=self._trust
                )
            if self._text_only:
                drop_vision(outline)
            needed, form = outline.num_parameters() * self._dtype.itemsize, _name(self._dtype)
            halve = " --dtype bfloat16 (without --quantize)," if form == "float32" else ""
        free = free_bytes(self.device)
        if needed > free:
            raise SetupError(
                f"Too little memory: {self._checkpoint.model} needs {gigabytes(needed)} as {form}, "
                f"and {self.device} has {gigabytes(free)} free. "
                f"Try a smaller model,{halve} or another --device."
            )


def _choose_device(settings: EngineSettings) -> torch.device:
    device = choose_device(settings.device)
    if settings.quantize and (device.type != "cpu" or settings.dtype not in ("auto", "float32")):
        raise SetupError("--quantize needs --device cpu, and no --dtype of 16 bits.")
    return device


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
