"""CUDA graphs, with which the host launches a whole forward pass in one call."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from corral.workers.engines.hf.runner.batch import ForwardBatch
from corral.workers.engines.hf.runner.packed import PackedRunner
from corral.workers.engines.hf.scheduling.plan import StepPlan

# Its id, slot, positions and so on, and the tiles that it may add, with room to spare.
_NUMBERS_FOR_A_TOKEN = 32


class GraphRunner:
    """Pads a step to the next size that has a graph, and replays that. Other steps run as usual.

    A graph knows its tensors by their addresses. So a step's arrays go to one buffer, and its
    logits to another, which all sizes share.
    """

    def __init__(self, packed: PackedRunner, largest: int, table_blocks: int) -> None:
        """`table_blocks` is the most that the block tables of one step can hold."""
        self._packed = packed
        self.sizes = graph_sizes(largest)
        numbers = largest * _NUMBERS_FOR_A_TOKEN + table_blocks
        self._buffer = torch.empty(numbers, dtype=torch.int64, device=packed.device)
        self._replays: dict[int, Callable[[], None]] = {}

    def capture(self, plan: StepPlan) -> None:
        """Capture every size, with a plan of one token. Raise if the model cannot be captured."""
        logits = self._packed.run(plan)
        self._logits = logits.new_empty(self.sizes[-1], logits.shape[1])
        recorder = Recorder()
        # The largest first, so that the others fit into the memory that it has used.
        for size in reversed(self.sizes):
            padded = plan.padded(size, self._packed.cache.spare_block)
            batch = self._packed.prepare(padded, buffer=self._buffer)
            self._replays[size] = recorder.record(functools.partial(self._forward, batch))

    def run(self, plan: StepPlan, previous: Tensor | None = None) -> Tensor:
        if len(plan) > self.sizes[-1] or plan.adapters or plan.images:
            return self._packed.run(plan, previous)
        return self.replay(self.pad(plan), previous)[: len(plan.logit_rows)]

    def replay(self, padded: StepPlan, previous: Tensor | None = None) -> Tensor:
        self._packed.prepare(padded, previous, self._buffer)
        self._replays[len(padded)]()
        return self._logits

    def keep(self, counts: Mapping[int, int]) -> None:
        """Do nothing: a model that has graphs has no recurrent states."""

    def pad(self, plan: StepPlan) -> StepPlan:
        size = next(size for size in self.sizes if size >= len(plan))
        return plan.padded(size, self._packed.cache.spare_block)

    def _forward(self, batch: ForwardBatch) -> None:
        self._logits[: len(batch.plan)] = self._packed.decoder(batch)


class Recorder:
    """Records functions as CUDA graphs that share their memory, since they never run together."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, function: Callable[[], None]) -> Callable[[], None]:
        """Return a function that replays the kernels which this one launches."""
        function()  # Compiling cannot be recorded.
        with _refusing_to_wait():  # Nor can waiting, and a recording that fails harms the device.
            function()
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.stream(torch.cuda.current_stream()),  # A failure would not switch back.
            torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"),
        ):
            function()
        return graph.replay


def graph_sizes(largest: int) -> list[int]:
    """Return the sizes up to this one. From 32 tokens on, padding adds at most a quarter."""
    sizes = [1, 2, 4, 8]
    while sizes[-1] < largest:
        power_of_two = 2 ** (sizes[-1].bit_length() - 1)
        sizes.append(sizes[-1] + max(power_of_two // 4, 8))
    return [size for size in sizes if size < largest] + [largest]


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
