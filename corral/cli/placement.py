"""Assigns workers to GPUs, and divides the memory of a GPU that several of them share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from corral.errors import SetupError

USABLE_MEMORY = 0.9
"""The part of a shared GPU that is divided. The rest is for CUDA's own use in each process."""


@dataclass(frozen=True)
class Gpu:
    """A GPU or a MIG instance."""

    id: str
    """Its name in CUDA_VISIBLE_DEVICES."""
    memory_bytes: int


@dataclass(frozen=True)
class Demand:
    """What one worker needs."""

    model: str
    gpu_count: int = 1
    weight_bytes: int = 0
    """The size of its weights on each of its GPUs, or 0 if that is unknown."""


@dataclass(frozen=True)
class Placement:
    """Where one worker runs."""

    gpus: tuple[Gpu, ...]
    memory_share: float | None = None
    """Its part of each GPU's whole memory, or None if it has its GPUs to itself."""


def place(demands: Sequence[Demand], gpus: Sequence[Gpu]) -> list[Placement]:
    """Return a placement for each demand, in the same order.

    The largest workers choose first, because the small ones fit in what they leave.
    """
    residents: dict[Gpu, list[Demand]] = {gpu: [] for gpu in gpus}
    chosen: dict[int, tuple[Gpu, ...]] = {}
    for index, demand in sorted(
        enumerate(demands), key=lambda pair: (-pair[1].gpu_count, -pair[1].weight_bytes)
    ):
        chosen[index] = _choose_gpus(demand, residents)
        for gpu in chosen[index]:
            residents[gpu].append(demand)

    placements = []
    for index, demand in enumerate(demands):
        shared = [gpu for gpu in chosen[index] if len(residents[gpu]) > 1]
        # An engine takes one share for all of its GPUs, so the smallest one holds.
        share = min((_memory_share(demand, gpu, residents[gpu]) for gpu in shared), default=None)
        placements.append(Placement(chosen[index], share))
    return placements


def _choose_gpus(demand: Demand, residents: dict[Gpu, list[Demand]]) -> tuple[Gpu, ...]:
    """Return the best GPUs for a worker, given the workers that each one already has.

    In order of importance: the weights fit, no replica is there, the GPU is idle, and each
    worker is left the most memory.
    """
    if demand.gpu_count > len(residents):
        raise SetupError(
            f"Each worker for {demand.model} needs {demand.gpu_count} GPUs, but can use only "
            f"{len(residents)}. Lower tensor_parallel_size, pipeline_parallel_size or "
            "data_parallel_size, or allow more GPUs with CUDA_VISIBLE_DEVICES and --device."
        )

    def cost(gpu: Gpu) -> tuple[float, int, bool, float]:
        others = residents[gpu]
        spare = _spare_bytes(gpu, [*others, demand])
        replicas = sum(other.model == demand.model for other in others)
        return max(-spare, 0), replicas, bool(others), -spare / (len(others) + 1)

    best = sorted(residents, key=cost)[: demand.gpu_count]
    return tuple(gpu for gpu in residents if gpu in best)


def _memory_share(demand: Demand, gpu: Gpu, residents: list[Demand]) -> float:
    """Return a worker's part of a GPU: its weights, and an equal part of what all weights leave."""
    spare = _spare_bytes(gpu, residents)
    if spare >= 0:
        share = (demand.weight_bytes + spare / len(residents)) / gpu.memory_bytes
    else:
        # Not refused: an engine may load the weights in fewer bits than the files have.
        share = USABLE_MEMORY * demand.weight_bytes / sum(each.weight_bytes for each in residents)
    # Rounded down, so that the shares never add up to too much. Engines refuse a share of 0.
    return max(math.floor(round(share * 1000, 6)), 1) / 1000


def _spare_bytes(gpu: Gpu, residents: list[Demand]) -> float:
    return gpu.memory_bytes * USABLE_MEMORY - sum(each.weight_bytes for each in residents)
