"""The connection to Redis, where controllers and gateways keep what they share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from corral.errors import SetupError, Unavailable

if TYPE_CHECKING:
    from redis.asyncio import Redis

KEY_PREFIX = "corral:v1"
"""Every key starts with the version of the format of its value."""

_TIMEOUT_SECONDS = 2


def connect(url: str) -> "Redis":
    """Return a Redis client that connects on first use.

    Callers bound their commands, as `asking_redis` does. The client's own `socket_timeout` is off,
    because it goes through `asyncio.wait_for`, which can swallow a cancellation in Python 3.11.
    """
    try:
        from redis.asyncio import BlockingConnectionPool, Redis
    except ImportError as error:
        raise SetupError.missing_extra("--redis", "redis") from error
    try:
        pool = BlockingConnectionPool.from_url(
            url, socket_timeout=None, socket_connect_timeout=1, timeout=2
        )
    except ValueError as error:
        # The message leaves out the URL, which may hold a password.
        raise SetupError("--redis is not a URL such as redis://127.0.0.1:6379/0.") from error
    return Redis.from_pool(pool)


@contextlib.asynccontextmanager
async def asking_redis() -> AsyncIterator[None]:
    """Raise `Unavailable` if the Redis calls in the block fail or take too long."""
    from redis.exceptions import RedisError  # An extra, which `connect` has checked for.

    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            yield
    except (RedisError, OSError) as error:
        raise Unavailable(f"Redis does not answer ({type(error).__name__})") from error
