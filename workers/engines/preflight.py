"""Runs a worker's checks on a checkpoint without downloading or loading its weights."""

import psutil

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.config import stated_text_config
from corral.model.weights import check_intact, find_weights
from corral.protocol.profile import Profile
from corral.settings import WEIGHTLESS_ENGINES, EngineSettings, WorkerSettings
from corral.workers.engines.selection import (
    check_installed,
    check_settings,
    create_engine,
    is_installed,
)


class Preflight:
    """Finds out whether a worker with these settings would refuse a checkpoint on this machine.

    Importing torch takes seconds, so the engine is asked only where the files leave a doubt.
    """

    def __init__(self, checkpoint: Checkpoint, settings: WorkerSettings) -> None:
        self._checkpoint = checkpoint
        self._settings = settings
        self._early_refusal: str | None = None
        self.needs_torch = False
        """If not, the caller may block torch before it builds the profile."""
        is_weightless = settings.engine.engine in WEIGHTLESS_ENGINES
        self._loads_weights = not (checkpoint.gguf or is_weightless)
        try:
            if self._loads_weights:
                weights = find_weights(checkpoint)
                check_intact(checkpoint, weights)
                check_installed(settings.engine)
                self.needs_torch = self._files_leave_doubt(weights.size)
        except SetupError as error:
            self._early_refusal = str(error)

    def refusal(self, profile: Profile) -> str | None:
        """Return the message with which a worker would refuse the model, or None."""
        if self._early_refusal:
            return self._early_refusal
        try:
            if self.needs_torch or not self._loads_weights:
                create_engine(self._checkpoint, profile, self._settings).check()
            else:
                self._check_small_files(profile)
        except SetupError as error:
            return str(error)
        return None

    def _files_leave_doubt(self, weight_bytes: int) -> bool:
        return (
            self._settings.engine != EngineSettings()
            or self._settings.profile.trust_remote_code
            or is_installed("vllm")
            or bool(stated_text_config(self._checkpoint).get("quantization_config"))
            # A folder's tensors are at hand, so they can be compared with the model's.
            or self._checkpoint.commit is None
            # In float32, weights of 16 bits take twice their size.
            or 2 * weight_bytes > psutil.virtual_memory().available
        )

    def _check_small_files(self, profile: Profile) -> None:
        from corral.workers.engines.hf.models.checks import (
            check_generator,
            check_pooler,
            check_transcriber,
        )

        check_settings(self._checkpoint, profile, "hf")
        checks = {"generation": check_generator, "transcription": check_transcriber}
        check = checks.get(profile.kind, check_pooler)
        check(self._checkpoint, self._settings.profile)
