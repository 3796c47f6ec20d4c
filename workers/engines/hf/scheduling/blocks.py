"""Tracks which blocks of the KV cache are in use, and which still hold a reusable prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from corral.protocol.wire import Image


class BlockPool:
    """Allocates the KV cache's blocks, and shares those that hold the same prefix."""

    def __init__(self, count: int, block_size: int) -> None:
        self.count = count
        self.block_size = block_size
        self._users = [0] * count
        # A stack, so that a lightly used cache keeps touching the same few pages of memory.
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Unused blocks that hold a prefix, the least recently used first."""
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def extend_keys(
        self, keys: list[bytes], tokens: Sequence[int], salt: str, images: Sequence[Image] = ()
    ) -> None:
        """Give every full block a key, which stands for all tokens and images up to its end."""
        size = self.block_size
        for start in range(len(keys) * size, len(tokens) - size + 1, size):
            content = array("q", tokens[start : start + size]).tobytes()
            for image in images:
                if start <= image.start < start + size:
                    content += image.digest.encode()
            before = keys[-1] if keys else hashlib.sha256(salt.encode()).digest()
            keys.append(hashlib.sha256(before + content).digest())

    def find_prefix(self, keys: Iterable[bytes]) -> list[int]:
        """Return the cached blocks for as many of the leading keys as have one."""
        found = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            found.append(block)
        return found

    def take(self, shared: list[int], fresh: int) -> list[int] | None:
        """Reserve the `shared` blocks and `fresh` new ones. Return None if too few are free."""
        if fresh + sum(block in self._idle for block in shared) > self.available:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = shared + [
            self._blank.pop() if self._blank else self._evict() for _ in range(fresh)
        ]
        for block in blocks:
            self._users[block] += 1
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        """Offer a full block for reuse under its key."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: the end of a prefix is of no use without its start, so it is evicted sooner.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] == 0:
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block
