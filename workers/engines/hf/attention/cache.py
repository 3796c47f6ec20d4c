"""The memory that holds the keys and values."""

from torch import Tensor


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
