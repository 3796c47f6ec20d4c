"""A queue in which no tenant can keep the others waiting."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    """A queue in which tenants take turns, and each one's items come in order."""

    def __init__(self) -> None:
        self._queues: dict[str, dict[int, T]] = {}
        self._tenants: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._tenants)

    def __iter__(self) -> Iterator[T]:
        """Yield one item of each tenant in turn, then each one's second, and so on."""
        rounds = itertools.zip_longest(*(queue.values() for queue in self._queues.values()))
        return (item for items in rounds for item in items if item is not None)

    def counts(self) -> Counter[str]:
        """Return how many items each tenant has."""
        return Counter({tenant: len(queue) for tenant, queue in self._queues.items()})

    def add(self, key: int, tenant: str, item: T) -> None:
        self._queues.setdefault(tenant, {})[key] = item
        self._tenants[key] = tenant

    def peek(self, running: Mapping[str, int] = {}) -> T:
        """Return the next item. The tenant with the fewest `running` goes first."""
        return next(iter(self._queues[self._next_tenant(running)].values()))

    def pop(self, running: Mapping[str, int] = {}) -> T:
        """Take the item that `peek` returns, and move its tenant to the back."""
        tenant = self._next_tenant(running)
        queue = self._queues[tenant] = self._queues.pop(tenant)
        key, item = next(iter(queue.items()))
        self.remove(key)
        return item

    def remove(self, key: int) -> bool:
        """Remove an item. Return whether it was in the queue."""
        if (tenant := self._tenants.pop(key, None)) is None:
            return False
        del self._queues[tenant][key]
        if not self._queues[tenant]:
            del self._queues[tenant]
        return True

    def _next_tenant(self, running: Mapping[str, int]) -> str:
        return min(self._queues, key=lambda tenant: running.get(tenant, 0))
