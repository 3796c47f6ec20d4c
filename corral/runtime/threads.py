"""Runs work on a request's text in threads, where it does not stall other requests' streams."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from corral.runtime.fair_semaphore import FairSemaphore

T = TypeVar("T")

SMALL_BYTES = 32 * 1024
"""Below this, the work takes less time than handing it to a thread."""

# Work queues only behind work of about its size, and the memory of big work does not add up.
_THREADS_BY_MAX_BYTES = {2**18: 4, 2**22: 1, math.inf: 1}


class ThreadPools:
    """Threads for work on text: a pool for each size of work, at which tenants take turns."""

    def __init__(self) -> None:
        self._pools = {
            max_bytes: (ThreadPoolExecutor(count, thread_name_prefix="text"), FairSemaphore(count))
            for max_bytes, count in _THREADS_BY_MAX_BYTES.items()
        }

    async def run(self, tenant: str, size: int, work: Callable[[], T]) -> T:
        threads, slots = next(pool for most, pool in self._pools.items() if size <= most)
        async with slots.turn(tenant):
            return await asyncio.get_running_loop().run_in_executor(threads, work)

    def close(self) -> None:
        for threads, _ in self._pools.values():
            threads.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class Threads:
    """The threads for one tenant's work on `size` bytes."""

    pools: ThreadPools
    tenant: str
    size: int

    @property
    def is_small(self) -> bool:
        return self.size < SMALL_BYTES

    def for_size(self, size: int) -> "Threads":
        return Threads(self.pools, self.tenant, size)

    async def run(self, work: Callable[[], T]) -> T:
        return await self.pools.run(self.tenant, self.size, work)

    async def run_unless_small(self, work: Callable[[], T]) -> T:
        """Run small work on the event loop, and any other in a thread."""
        return work() if self.is_small else await self.run(work)
