"""The engine for speech models. Its bookkeeping runs on the event loop."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.protocol.features import STANDARD_FEATURES
from corral.protocol.profile import Profile
from corral.protocol.wire import Load, Output, Submit
from corral.settings import WorkerSettings
from corral.workers.engines.base import choose_context
from corral.workers.engines.device import free_bytes, gigabytes, keep_freed_memory
from corral.workers.engines.hf.options import HfOptions
from corral.workers.engines.hf.speech.batch import WindowBatch
from corral.workers.engines.hf.speech.loading import WhisperLoader
from corral.workers.engines.hf.speech.model import SlottedWhisper
from corral.workers.engines.hf.thread import TensorThread
from corral.workers.fair_queue import FairQueue

_CPU_SLOTS, _GPU_SLOTS = 16, 64


class SpeechEngine:
    """Runs a Whisper model. Each step starts one waiting window, if a slot is free."""

    name = "hf"
    features = STANDARD_FEATURES
    is_full = False  # A window soon leaves its slot, and one that was paused would begin again.

    def __init__(self, checkpoint: Checkpoint, profile: Profile, settings: WorkerSettings) -> None:
        assert profile.speech
        self._checkpoint = checkpoint
        self._tokens = profile.speech
        self._settings = settings
        self._options = HfOptions.parse(
            settings.engine.engine_arg, only=("max_num_seqs", "gpu_memory_utilization")
        )
        self.context_length = choose_context(profile, settings.engine.max_context)
        if self.context_length != profile.context_length:
            raise SetupError("A speech model takes no --max-context: a window may need all of it.")
        self.vocab_size = self.cache_tokens = self._slots = 0
        self._thread = TensorThread(settings.engine.threads)
        self._waiting = FairQueue[Submit]()
        self._arrivals: dict[int, float] = {}
        self._running: dict[int, str] = {}
        """Their tenants."""
        self._cancelled: set[int] = set()
        self._has_work = asyncio.Event()

    @property
    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting))

    def check(self) -> None:
        WhisperLoader(self._checkpoint, self._settings)

    async def start(self) -> None:
        self._batch = await self._thread.run(self._load)

    def close(self) -> None:
        """Do nothing: this engine holds nothing outside the process."""

    def submit(self, submit: Submit) -> None:
        self._waiting.add(submit.id, submit.tenant, submit)
        self._arrivals[submit.id] = time.monotonic()
        self._has_work.set()

    def cancel(self, submit_id: int) -> None:
        if self._waiting.remove(submit_id) or submit_id in self._running:
            self._arrivals.pop(submit_id, None)
            self._cancelled.add(submit_id)

    async def steps(self) -> AsyncIterator[list[Output]]:
        while True:
            if not (self._waiting or self._running or self._cancelled):
                self._has_work.clear()
                await self._has_work.wait()
            new, waited = self._next_window()
            cancelled, self._cancelled = self._cancelled, set()
            outputs = await self._thread.run(self._batch.step, new, cancelled)
            for output in outputs:
                if output.detection:
                    output.queue_seconds = waited
                if output.finish:
                    self._running.pop(output.id, None)
                    self._cancelled.discard(output.id)
            yield outputs

    def _next_window(self) -> tuple[Submit | None, float]:
        """Return the window to start now, if there is one, and for how long it has waited."""
        if not self._waiting or len(self._running) == self._slots:
            return None, 0
        submit = self._waiting.pop(Counter(self._running.values()))
        self._running[submit.id] = submit.tenant
        return submit, time.monotonic() - self._arrivals.pop(submit.id)

    def _load(self) -> WindowBatch:
        loader = WhisperLoader(self._checkpoint, self._settings)
        model = loader.load()
        self.vocab_size = model.config.vocab_size
        is_on_cpu = model.device.type == "cpu"
        share = 1 if is_on_cpu else self._options.gpu_memory_utilization
        # The other half is for the encoder's pass, and for whatever else runs here.
        room, needed = int(free_bytes(model.device) * share / 2), SlottedWhisper.slot_bytes(model)
        wanted = self._options.max_num_seqs or (_CPU_SLOTS if is_on_cpu else _GPU_SLOTS)
        self._slots = min(wanted, room // needed)
        if not self._slots:
            raise SetupError(
                f"Too little memory: a window of {self._checkpoint.model} needs "
                f"{gigabytes(needed)}, and {model.device} has {gigabytes(room)} to spare."
            )
        slotted = SlottedWhisper(model, loader.extractor, self._slots)
        keep_freed_memory()
        return WindowBatch(slotted, self._tokens)
