"""A semaphore at which no tenant can keep the others waiting."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncIterator


class FairSemaphore:
    """Gives a free slot to the waiting tenant that holds the fewest, and among equals in turn."""

    def __init__(self, slots: int, *, per_tenant: int | None = None) -> None:
        self._slots = slots
        self._per_tenant = per_tenant or slots
        self._holders = Counter[str]()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    @property
    def has_waiters(self) -> bool:
        return any(not each.cancelled() for queue in self._waiting.values() for each in queue)

    @contextlib.asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[None]:
        """Wait for a slot, and hold it during the block."""
        await self.acquire(tenant)
        try:
            yield
        finally:
            self.release(tenant)

    async def acquire(self, tenant: str) -> None:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(granted)
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self.release(tenant)
            raise

    def release(self, tenant: str) -> None:
        self._holders -= Counter([tenant])
        if tenant in self._waiting:
            self._waiting[tenant] = self._waiting.pop(tenant)  # To the back.
        self._grant()

    def _grant(self) -> None:
        while self._waiting and self._holders.total() < self._slots:
            tenant = min(self._waiting, key=self._holders.__getitem__)
            if self._holders[tenant] >= self._per_tenant:
                return
            granted = self._waiting[tenant].popleft()
            if not self._waiting[tenant]:
                del self._waiting[tenant]
            if not granted.cancelled():
                self._holders[tenant] += 1
                granted.set_result(None)
