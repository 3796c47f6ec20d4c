"""Has jobs pause while a live request waits for its first token.

The gateway and a worker often share their cores, and a step is as slow as its slowest thread.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from corral.runtime.waiting import wait_at_most

_LONGEST_PAUSE_SECONDS = 0.25


class LivePriority:
    """Jobs go on after a pause for as long as it lasted, so they keep half of the time."""

    def __init__(self) -> None:
        self._starting = 0
        self._none_starting = asyncio.Event()
        self._no_pause_before = 0.0

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Mark the time from a live request's dispatch to its first token."""
        self._starting += 1
        self._none_starting.clear()
        try:
            yield
        finally:
            self._starting -= 1
            if not self._starting:
                self._none_starting.set()

    async def give_way(self) -> None:
        """Wait briefly if a live request is starting."""
        began = time.monotonic()
        if self._starting and began >= self._no_pause_before:
            await wait_at_most(_LONGEST_PAUSE_SECONDS, self._none_starting.wait())
            self._no_pause_before = 2 * time.monotonic() - began
