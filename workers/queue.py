"""A queue in which no tenant can keep the others waiting."""

from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    """Tenants take turns, and each one's items come in order."""

    def __init__(self) -> None:
        self._lines: dict[str, dict[int, T]] = {}
        self._tenants: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._tenants)

    def add(self, key: int, tenant: str, item: T) -> None:
        self._lines.setdefault(tenant, {})[key] = item
        self._tenants[key] = tenant

    def peek(self) -> T:
        return next(iter(next(iter(self._lines.values())).values()))

    def pop(self) -> T:
        tenant, line = next(iter(self._lines.items()))
        item = self.peek()
        self.remove(next(iter(line)))
        if line:
            self._lines[tenant] = self._lines.pop(tenant)
        return item

    def remove(self, key: int) -> bool:
        if (tenant := self._tenants.pop(key, None)) is None:
            return False
        del self._lines[tenant][key]
        if not self._lines[tenant]:
            del self._lines[tenant]
        return True
