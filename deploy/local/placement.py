"""Assigns workers to GPUs, and divides the memory of a GPU that several of them share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from corral.deploy.sections import USABLE_GPU_MEMORY
from corral.errors import SetupError

# Workers that take turns on a GPU get this much beside their weights, for their cache and steps.
_WORKING_PART, _WORKING_BYTES = 0.25, 2 * 10**9


@dataclass(frozen=True)
class Gpu:
    """A GPU or a MIG instance."""

    id: str
    """Its name in CUDA_VISIBLE_DEVICES."""
    memory_bytes: int


@dataclass(frozen=True)
class GpuDemand:
    """What one worker needs."""

    model: str
    gpu_count: int = 1
    weight_bytes: int = 0
    """The size of its weights on each of its GPUs, or 0 if that is unknown."""
    fraction: float | None = None
    """The part of each GPU that the user has given it."""
    is_optional: bool = False
    """Whether it runs only on demand, and so can take turns with others."""
    allowed: tuple[Gpu, ...] | None = None
    """The GPUs that it may use, if not all."""

    def fixed_bytes(self, gpu: Gpu) -> float:
        """Return the memory that it gets before the rest of a GPU is divided."""
        return self.fraction * _usable_bytes(gpu) if self.fraction else self.weight_bytes

    def working_bytes(self, gpu: Gpu) -> float:
        """Return the least memory in which it works well."""
        least = self.weight_bytes * (1 + _WORKING_PART) + _WORKING_BYTES
        return self.fixed_bytes(gpu) if self.fraction else min(least, _usable_bytes(gpu))


@dataclass(frozen=True)
class Placement:
    """Where one worker runs."""

    gpus: tuple[Gpu, ...]
    memory_share: float | None = None
    """Its part of each GPU's whole memory, or None if it has its GPUs to itself."""


def place(demands: Sequence[GpuDemand], gpus: Sequence[Gpu]) -> list[Placement]:
    """Return a placement for each demand, in the same order.

    The largest workers choose first, because the small ones fit in what they leave.
    """
    residents: dict[Gpu, list[GpuDemand]] = {gpu: [] for gpu in gpus}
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


def _choose_gpus(demand: GpuDemand, residents: dict[Gpu, list[GpuDemand]]) -> tuple[Gpu, ...]:
    """Return the best GPUs for a worker, given the workers that each one already has.

    In order of importance: the weights fit, no replica is there, the GPU is idle, and each
    worker is left the most memory.
    """
    allowed = demand.allowed or tuple(residents)
    if demand.gpu_count > len(allowed):
        raise SetupError(
            f"Each worker for {demand.model} needs {demand.gpu_count} GPUs, but can use only "
            f"{len(allowed)}. Lower tensor_parallel_size, pipeline_parallel_size or "
            "data_parallel_size, or allow more GPUs with CUDA_VISIBLE_DEVICES and --device."
        )

    def cost(gpu: Gpu) -> tuple[float, int, bool, float]:
        others = residents[gpu]
        spare = _spare_bytes(gpu, [*others, demand])
        replicas = sum(other.model == demand.model for other in others)
        return max(-spare, 0), replicas, bool(others), -spare / (len(others) + 1)

    best = sorted(allowed, key=cost)[: demand.gpu_count]
    return tuple(gpu for gpu in residents if gpu in best)


def _memory_share(demand: GpuDemand, gpu: Gpu, residents: list[GpuDemand]) -> float:
    """Return a worker's part of a GPU: its weights, and an equal part of what all weights leave.

    If the GPU cannot hold all its workers and some are optional, they take turns. Each then gets
    what it needs, and the shares add up to more than the GPU.
    """
    spare, usable = _spare_bytes(gpu, residents), _usable_bytes(gpu)
    is_crowded = sum(each.working_bytes(gpu) for each in residents) > usable
    if demand.fraction or (is_crowded and any(each.is_optional for each in residents)):
        size = demand.working_bytes(gpu)
    elif spare >= 0:
        size = demand.weight_bytes + spare / sum(not each.fraction for each in residents)
    else:
        # Not refused: an engine may load the weights in fewer bits than the files have.
        size = usable * demand.weight_bytes / (usable - spare)
    # Rounded down, so that the shares never add up to too much. Engines refuse a share of 0.
    return max(math.floor(round(size / gpu.memory_bytes * 1000, 6)), 1) / 1000


def _spare_bytes(gpu: Gpu, residents: list[GpuDemand]) -> float:
    return _usable_bytes(gpu) - sum(each.fixed_bytes(gpu) for each in residents)


def _usable_bytes(gpu: Gpu) -> float:
    return gpu.memory_bytes * USABLE_GPU_MEMORY
