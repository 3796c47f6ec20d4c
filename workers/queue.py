"""A queue in which no tenant can keep the others waiting."""

from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    """A queue in which tenants take turns, and each one's items come in order."""

    def __init__(self) -> None:
        self._queues: dict[str, dict[int, T]] = {}
        self._tenants: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._tenants)

    def add(self, key: int, tenant: str, item: T) -> None:
        self._queues.setdefault(tenant, {})[key] = item
        self._tenants[key] = tenant

    def peek(self) -> T:
        return next(iter(next(iter(self._queues.values())).values()))

    def pop(self) -> T:
        """Take the next item, and move its tenant to the back."""
        tenant, queue = next(iter(self._queues.items()))
        item = self.peek()
        self.remove(next(iter(queue)))
        if queue:
            self._queues[tenant] = self._queues.pop(tenant)
        return item

    def remove(self, key: int) -> bool:
        """Remove an item. Return whether it was in the queue."""
        if (tenant := self._tenants.pop(key, None)) is None:
            return False
        del self._queues[tenant][key]
        if not self._queues[tenant]:
            del self._queues[tenant]
        return True
