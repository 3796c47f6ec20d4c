"""Keeps the device busy, by launching each step before the one before it is committed."""

import torch

from corral.protocol.wire import Output
from corral.workers.engines.hf.runner.packed import Runner
from corral.workers.engines.hf.runner.step import SampledStep
from corral.workers.engines.hf.scheduling.scheduler import Scheduler
from corral.workers.engines.hf.scheduling.sequence import Chunk
from corral.workers.sampling.sampler import Sampler


class Pipeline:
    """Runs a scheduler's steps.

    With `overlaps`, the device and the host work side by side:

        device   forward n   sample n   forward n+1                       sample n+1
        host     schedule and launch n+1    commit n, launch sample n+1, deliver n

    A forward pass takes its tokens from the device. Only sampling needs them on the host, for
    grammars and penalties, and it is launched while that forward pass still runs.
    """

    def __init__(
        self, scheduler: Scheduler, runner: Runner, sampler: Sampler, *, overlaps: bool
    ) -> None:
        self.runner = runner
        self._scheduler = scheduler
        self._sampler = sampler
        self._overlaps = overlaps
        self._launched: SampledStep | None = None

    def schedule(self) -> list[Chunk]:
        """Return the next step's chunks, or none while it must wait for the launched one."""
        # Until a draft is checked, nobody knows at which position its sequence goes on.
        if self._launched and self._launched.has_draft:
            return []
        return self._scheduler.schedule()

    @torch.inference_mode()
    def advance(self, chunks: list[Chunk]) -> list[Output]:
        """Launch a step for the chunks, and return the outputs of the step before."""
        if not chunks:
            return self._commit()
        previous = self._launched.token_ids if self._launched else None
        logits = self.runner.run(self._scheduler.plan(chunks), previous)
        outputs = self._commit()
        self._launched = SampledStep(chunks, logits, self._sampler)
        return outputs if self._overlaps else self._commit()

    def _commit(self) -> list[Output]:
        if self._launched is None:
            return []
        outputs, kept = self._launched.commit()
        self._launched = None
        self.runner.keep(kept)
        return outputs
