"""`corral worker` with a stand-in for the GPU, on which every step takes the same time.

The host does all of its own work: scheduling, plans, tiles, uploads, the sampler's inputs, commits
and delivery. For each hundred full steps, it prints the share of time in which the stand-in ran.
"""

import os
import time

import torch

from benchmarks.overlap import CLIENTS, STEP_SECONDS
from corral.cli import main
from corral.workers.engines.hf.runner import pipeline, step
from corral.workers.sampling import triton_sampler

WINDOW = 100
TOKEN = int(os.environ["TOKEN"])


class Device:
    """Takes steps in order. Only reading a result waits for it."""

    free_at = 0.0

    def __init__(self):
        self._starts = []

    def forward(self, batch):
        start = max(time.perf_counter(), Device.free_at)
        Device.free_at = start + STEP_SECONDS
        is_full = len(batch.plan) == len(batch.plan.counts) == CLIENTS
        self._starts = [*self._starts, start] if is_full else []
        if len(self._starts) > WINDOW:
            print(f"Busy share {WINDOW * STEP_SECONDS / (start - self._starts[0]):.4f}", flush=True)
            self._starts = [start]
        return torch.zeros(len(batch.logit_rows), 32)


class Download:
    def __init__(self, tensor):
        self._tensor, self._done_at = tensor, Device.free_at

    def wait(self):
        time.sleep(max(self._done_at - time.perf_counter(), 0))
        return self._tensor


class SamplingKernel:
    def __getitem__(self, grid):
        return lambda logits, settings, keys, tokens, *_, **__: tokens.fill_(TOKEN)


def stand_in(self, scheduler, runner, *arguments, start=pipeline.Pipeline.__init__, **options):
    runner.decoder = Device().forward
    step.Download = Download
    triton_sampler._sample = SamplingKernel()
    start(self, scheduler, runner, *arguments, **options)


if __name__ == "__main__":
    pipeline.Pipeline.__init__ = stand_in
    main()
