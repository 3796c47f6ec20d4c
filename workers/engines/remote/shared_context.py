"""Keeps the requests to a llama.cpp server within the one context that its slots may share.

When that context is full, the server fails every request that it is running.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator


class SharedContext:
    """Lets requests in, in the order of their coming, while their tokens fit."""

    def __init__(self, tokens: int) -> None:
        self._size = tokens
        self._free = tokens
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def holding(self, tokens: int) -> AsyncIterator[float]:
        """Hold room for this many tokens within the block. Yield how long the wait for it was."""
        tokens, arrived = min(tokens, self._size), time.monotonic()
        async with self._turn:
            while self._free < tokens:
                self._freed.clear()
                await self._freed.wait()
            self._free -= tokens
        try:
            yield time.monotonic() - arrived
        finally:
            self._free += tokens
            self._freed.set()
