"""The HF engine's loop: schedule, run, finish."""

import asyncio
from collections.abc import AsyncIterator

from corral.errors import InvalidRequest
from corral.model.checkpoint import Checkpoint
from corral.protocol.features import STANDARD_FEATURES
from corral.protocol.profile import Profile
from corral.protocol.wire import Load, Output, Submit
from corral.settings import WorkerSettings
from corral.workers.engines.base import choose_context
from corral.workers.engines.hf.loading import load
from corral.workers.engines.hf.model import ModelLoader
from corral.workers.engines.hf.options import Options
from corral.workers.engines.hf.sequence import Sequence
from corral.workers.engines.hf.step import compute_step
from corral.workers.engines.hf.thread import TensorThread
from corral.workers.sampling.grammar import Grammars


class HfEngine:
    """The engine that generates text with a transformers model, in continuous batches.

    Bookkeeping runs on the event loop and tensors on one thread, so nothing needs a lock.
    """

    name = "hf"
    features = STANDARD_FEATURES

    def __init__(self, checkpoint: Checkpoint, profile: Profile, settings: WorkerSettings) -> None:
        self._checkpoint = checkpoint
        self._profile = profile
        self._settings = settings
        self._options = Options.parse(settings.engine.engine_arg)
        self.context_length = choose_context(profile, settings.engine.max_context)
        self.vocab_size = self.cache_tokens = 0
        self.load = Load()
        self._thread = TensorThread(settings.engine.threads)
        self._sequences: dict[int, Sequence] = {}
        self._compiling: dict[int, asyncio.Task[None]] = {}
        self._never_started: list[Output] = []
        self._cancelled: set[int] = set()
        self._has_work = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return self._scheduler.is_full

    def check(self) -> None:
        loader = ModelLoader(self._checkpoint, self._settings)
        if self._checkpoint.commit is None:
            loader.check_tensors()

    async def start(self) -> None:
        loaded = await self._thread.run(
            load, self._checkpoint, self._settings, self._options, self.context_length
        )
        self._runner, self._scheduler = loaded.runner, loaded.scheduler
        self.context_length, self.vocab_size = loaded.context_length, loaded.vocab_size
        self.cache_tokens = loaded.cache_tokens
        self._grammars = await asyncio.to_thread(Grammars, self._profile, self.vocab_size)

    def close(self) -> None:
        """Do nothing: this engine holds nothing outside the process."""

    def submit(self, submit: Submit) -> None:
        if submit.grammar is None:
            self._add(Sequence(submit))
        else:
            self._compiling[submit.id] = asyncio.create_task(self._add_constrained(submit))

    def cancel(self, submit_id: int) -> None:
        if task := self._compiling.pop(submit_id, None):
            task.cancel()
            self._end_early(Output(submit_id, finish="cancelled"))
        else:
            self._cancelled.add(submit_id)

    async def steps(self) -> AsyncIterator[list[Output]]:
        while True:
            if self._never_started:
                ended, self._never_started = self._never_started, []
                yield ended
            if not (self._sequences or self._never_started):
                self._has_work.clear()
                await self._has_work.wait()
            cancelled, self._cancelled = self._cancelled & self._sequences.keys(), set()
            if cancelled:
                yield self._finish([Output(key, finish="cancelled") for key in cancelled])
            elif chunks := self._scheduler.schedule():
                self.load = self._scheduler.load
                yield self._finish(await self._thread.run(compute_step, self._runner, chunks))

    def _add(self, sequence: Sequence) -> None:
        self._sequences[sequence.submit.id] = sequence
        self._scheduler.add(sequence)
        self._has_work.set()

    async def _add_constrained(self, submit: Submit) -> None:
        """Add a sequence once its grammar has compiled, in a thread so that the batch goes on."""
        try:
            self._add(
                await asyncio.to_thread(lambda: Sequence(submit, self._grammars.matcher(submit)))
            )
        except InvalidRequest as error:
            self._end_early(Output(submit.id, finish="invalid", error=str(error)))
        del self._compiling[submit.id]

    def _end_early(self, output: Output) -> None:
        self._never_started.append(output)
        self._has_work.set()

    def _finish(self, outputs: list[Output]) -> list[Output]:
        for output in outputs:
            if output.finish:
                self._scheduler.remove(self._sequences.pop(output.id))
        self.load = self._scheduler.load
        return outputs
