"""Runs work on a request's text in threads, where it does not stall other requests' streams."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

SMALL_REQUEST_BYTES = 32 * 1024
"""Below this, the work takes less time than handing it to a thread."""

# Big requests queue by themselves, so that they hold up no chat and their memory does not add up.
_BIG_REQUEST_BYTES = 256 * 1024
_BIG_WORK = ThreadPoolExecutor(max_workers=1, thread_name_prefix="big-text")
_OTHER_WORK = ThreadPoolExecutor(max_workers=4, thread_name_prefix="text")


async def run_in_thread(request_bytes: int, work: Callable[[], T]) -> T:
    """Run `work` in one of the threads for requests of this size."""
    threads = _BIG_WORK if request_bytes > _BIG_REQUEST_BYTES else _OTHER_WORK
    return await asyncio.get_running_loop().run_in_executor(threads, work)


async def run_in_thread_unless_small(request_bytes: int, work: Callable[[], T]) -> T:
    """Run `work` on the event loop for a small request, and in a thread for any other."""
    if request_bytes < SMALL_REQUEST_BYTES:
        return work()
    return await run_in_thread(request_bytes, work)
