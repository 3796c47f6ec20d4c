"""Counts each key's requests and tokens against its quotas."""

import asyncio
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from limits import parse_many
from limits.aio.storage import MemoryStorage, RedisStorage
from limits.aio.strategies import FixedWindowRateLimiter

from corral.errors import QuotaSpent
from corral.gateway.accounts.keys import Key
from corral.runtime.redis import KEY_PREFIX

if TYPE_CHECKING:
    from redis.asyncio import Redis

log = logging.getLogger(__name__)

T = TypeVar("T")

_PAUSE_SECONDS = 1.0
_parse = functools.lru_cache(maxsize=1024)(parse_many)


class Quotas:
    """Counts usage both in Redis and in this process.

    While Redis is unreachable, this gateway's own counts decide.
    """

    def __init__(self, redis: "Redis | None") -> None:
        self._local = FixedWindowRateLimiter(MemoryStorage())
        self._shared = None
        if redis:
            pool: Any = redis.connection_pool
            storage = RedisStorage(
                "async+redis://",
                implementation="redispy",
                connection_pool=pool,
                key_prefix=f"{KEY_PREFIX}:quota",
            )
            self._shared = FixedWindowRateLimiter(storage)
        self._skip_redis_until = 0.0
        self._charges: set[asyncio.Task[None]] = set()

    async def admit(self, key: Key) -> None:
        """Count a request, or raise `QuotaSpent`.

        Its size is not known yet, so one token left in the quota is enough.
        """
        if not (key.tokens or key.requests):
            return
        if refusal := await self._count_in_both(lambda limiter: _admit(limiter, key)):
            raise refusal

    def charge(self, key: Key, tokens: int) -> None:
        """Count tokens against the key's quotas, in the background."""

        async def spend(limiter: FixedWindowRateLimiter) -> None:
            for quota in _parse(key.tokens):
                await limiter.hit(quota, key.sha256, "tokens", cost=tokens)

        if key.tokens and tokens:
            self._charges.add(task := asyncio.create_task(self._count_in_both(spend)))
            task.add_done_callback(self._charges.discard)

    async def aclose(self) -> None:
        await asyncio.gather(*self._charges)

    async def _count_in_both(self, count: Callable[[FixedWindowRateLimiter], Awaitable[T]]) -> T:
        """Run `count` locally and in Redis. Return Redis's result, or else the local one."""
        local = await count(self._local)
        if self._shared is None or time.monotonic() < self._skip_redis_until:
            return local
        try:
            async with asyncio.timeout(_PAUSE_SECONDS):
                shared = await count(self._shared)
        except Exception as error:  # Whatever is wrong with Redis, requests go on.
            if not self._skip_redis_until:
                log.warning(
                    "Redis does not answer (%s); quotas count this gateway alone",
                    type(error).__name__,
                )
            self._skip_redis_until = time.monotonic() + _PAUSE_SECONDS
            return local
        self._skip_redis_until = 0
        return shared


async def _admit(limiter: FixedWindowRateLimiter, key: Key) -> QuotaSpent | None:
    quotas = [
        (unit, quota)
        for unit in ("tokens", "requests")
        if (text := getattr(key, unit))
        for quota in _parse(text)
    ]
    # Look at all before counting in any, so that a refused request costs nothing.
    steps = [(limiter.test, *entry) for entry in quotas]
    steps += [(limiter.hit, *entry) for entry in quotas if entry[0] == "requests"]
    for step, unit, quota in steps:
        if not await step(quota, key.sha256, unit):
            reset, _ = await limiter.get_window_stats(quota, key.sha256, unit)
            seconds = max(math.ceil(reset - time.time()), 1)
            refusal = QuotaSpent(
                f"This key's quota of {unit}, {quota}, is spent. It renews in {seconds} s."
            )
            refusal.retry_after = seconds
            return refusal
    return None
