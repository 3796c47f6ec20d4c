"""Waits for something that may never happen."""

import asyncio
import contextlib
from collections.abc import Awaitable


async def wait_at_most(seconds: float, awaitable: Awaitable[object]) -> None:
    """Wait until the awaitable is done or the time is up. Running out of time is no error."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await awaitable
