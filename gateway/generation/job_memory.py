"""Bounds the memory that jobs' requests take, within what live requests leave."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator

from corral.runtime.fair_semaphore import FairSemaphore
from corral.settings import FREE_BYTES

_POLL_SECONDS = 0.02
_FILES_AT_ONCE = 2


class JobMemory:
    """Gives jobs a quarter of --max-buffered-bytes, and one key's jobs half of that.

    A request that is larger runs alone. Live requests are never refused because of jobs.
    """

    def __init__(self, live: Counter[str], max_buffered_bytes: int) -> None:
        self._live = live
        self._max_total = max_buffered_bytes
        self._held = Counter[str]()
        self._own_queues = defaultdict[str, asyncio.Lock](asyncio.Lock)
        # Each key has one request in this queue at most, so keys take turns.
        self._queue = asyncio.Lock()
        self._readers = FairSemaphore(_FILES_AT_ONCE, per_tenant=1)

    def reading_file(self, owner: str, size: int) -> contextlib.AbstractAsyncContextManager[None]:
        """Wait for a turn to split a batch's file. That is brief, so it waits for no answer."""
        return self._readers.turn(owner) if size > FREE_BYTES else contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def holding(self, owner: str, size: int) -> AsyncIterator[None]:
        """Wait until there is room for a request of this size, and keep it during the block."""
        if size <= FREE_BYTES:
            yield
            return
        async with self._own_queues[owner]:
            while not _fits(size, self._held[owner], self._max_total // 8):
                await asyncio.sleep(_POLL_SECONDS)
            async with self._queue:
                while not self._has_room(size):
                    await asyncio.sleep(_POLL_SECONDS)
                self._held[owner] += size
        try:
            yield
        finally:
            self._held -= Counter({owner: size})

    def _has_room(self, size: int) -> bool:
        jobs = self._held.total()
        everything = jobs + self._live.total()
        return _fits(size, jobs, self._max_total // 4) and _fits(size, everything, self._max_total)


def _fits(size: int, held: int, limit: int) -> bool:
    return not held or held + size <= limit
