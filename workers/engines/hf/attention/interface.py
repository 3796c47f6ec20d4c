"""What attention backends share: the KV cache, their interface, and their kernels' tiles."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from corral.workers.engines.hf.scheduling.plan import StepPlan, offsets
from corral.workers.engines.hf.vision.prompt import Ints


class KVCache:
    """Holds each layer's keys and values as [slots, heads, size].

    A token's slot is its block's number times the block size, plus its place in the block.
    """

    def __init__(self, blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self.spare_block = blocks
        """One more block, which no sequence gets. A step's padding writes to it."""
        self.layers: list[tuple[Tensor, Tensor]] = []

    @property
    def bytes_per_token(self) -> int:
        return sum(tensor[0].nbytes for layer in self.layers for tensor in layer)

    def resized(self, blocks: int, block_size: int) -> "KVCache":
        """Allocate a cache for the same layers, with this many blocks."""
        cache = KVCache(blocks, block_size)
        for number, (key, value) in enumerate(self.layers):
            cache.layer(number, key, value)
        return cache

    def layer(self, number: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values, which are allocated like these when it first runs.

        So no config has to be understood.
        """
        if number == len(self.layers):
            slots = (self.spare_block + 1) * self.block_size
            keys = key.new_empty(slots, *key.shape[1:])
            self.layers.append((keys, value.new_empty(slots, *value.shape[1:])))
        return self.layers[number]


class AttentionLayer(NamedTuple):
    """How one layer of a model attends."""

    heads: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each head, the score of a key that has no value."""


Attend = Callable[[Tensor, Tensor, Tensor, AttentionLayer], Tensor]
"""Takes a step's queries as [tokens, heads, size], and a layer's cached keys and values."""


class Backend(Protocol):
    """Computes causal attention over the paged cache, which already holds the step's own keys."""

    def index(self, plan: StepPlan) -> dict[str, Ints]:
        """Return the arrays that it needs on the device. They go up with the step's tokens."""

    def prepare(self, plan: StepPlan, uploaded: Mapping[str, Tensor]) -> Attend:
        """Return the function that attends for each layer of this step."""


def cut_into_tiles(plan: StepPlan, numbers: Ints, tokens: int) -> Ints:
    """Cut these chunks into tiles, each as its first row, its tokens and its table's start."""
    pieces = -(-plan.counts[numbers] // tokens)
    owners = np.repeat(numbers, pieces)
    skipped = (np.arange(len(owners)) - np.repeat(offsets(pieces), pieces)) * tokens
    counts = np.minimum(plan.counts[owners] - skipped, tokens)
    tiles = np.stack([plan.first_rows[owners] + skipped, counts, plan.table_starts[owners]], axis=1)
    return tiles[::-1]  # A chunk's last tile has the most keys, and should start first.


def visible_positions(plan: StepPlan) -> dict[str, Ints]:
    """Return each token's position, and the last that it sees in each kind of layer."""
    return {
        "positions": plan.positions,
        "last_visible": plan.last_visible(is_sliding=False),
        "last_visible_in_window": plan.last_visible(is_sliding=True),
    }
