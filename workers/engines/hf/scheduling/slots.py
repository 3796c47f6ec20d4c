"""Tracks the slots that hold a hybrid model's recurrent states, and which hold a prefix's."""

import heapq
from collections import OrderedDict

StateCopy = tuple[int | None, int]
"""A source slot, or None for a blank state, and a target slot."""


class StateSlots:
    """Gives each running sequence a slot, and keeps snapshots of states in further ones.

    A state sums up every token so far, so a prefix can be reused only where a snapshot was taken.
    """

    def __init__(self, running: int, snapshots: int) -> None:
        self.count = running + snapshots
        # A heap: with the lowest first, the slots in use are neighbours and advance in one call.
        self._free = list(range(running))
        self._spare = list(reversed(range(running, self.count)))
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()
        """By the key of the block at which each was taken, the least recently used first."""
        self._copies: list[StateCopy] = []

    def has(self, key: bytes) -> bool:
        return key in self._snapshots

    def take(self, key: bytes | None) -> int:
        """Return a slot that starts from the snapshot with this key, or from a blank state."""
        slot = heapq.heappop(self._free)
        if key:
            self._snapshots.move_to_end(key)
        self._copies.append((self._snapshots[key] if key else None, slot))
        return slot

    def release(self, slot: int) -> None:
        heapq.heappush(self._free, slot)

    def save(self, slot: int, key: bytes) -> bool:
        """Take a snapshot of a slot. Return False if there is one for this key already."""
        if key in self._snapshots:
            return False
        target = self._spare.pop() if self._spare else self._snapshots.popitem(last=False)[1]
        self._snapshots[key] = target
        self._copies.append((slot, target))
        return True

    def discard(self, key: bytes) -> None:
        if key in self._snapshots:
            self._spare.append(self._snapshots.pop(key))

    def take_copies(self) -> list[StateCopy]:
        """Return the copies to make, in order, before the next step."""
        copies, self._copies = self._copies, []
        return copies
