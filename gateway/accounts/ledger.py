"""Keeps the counts behind quotas: what each key has spent, and what gateways reserve for it."""

import asyncio
import functools
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from limits import RateLimitItem, parse_many
from limits.aio.storage import MemoryStorage, RedisStorage
from limits.aio.strategies import FixedWindowRateLimiter

from corral.gateway.accounts.keys import Key
from corral.runtime.redis import KEY_PREFIX

if TYPE_CHECKING:
    from redis.asyncio import Redis

log = logging.getLogger(__name__)

T = TypeVar("T")
Unit = Literal["tokens", "requests"]
_Count = tuple[RateLimitItem, str, Unit]

_UNITS: tuple[Unit, ...] = ("tokens", "requests")
_PAUSE_SECONDS = 1.0
# After this, the reservations of a gateway that died stop counting.
_LEASE_SECONDS = 15


@dataclass(frozen=True)
class Standing:
    """What is left of one of a key's quotas."""

    unit: Unit
    quota: RateLimitItem
    remaining: int
    renews_at: float

    @property
    def renews_in(self) -> int:
        return max(math.ceil(self.renews_at - time.time()), 1)

    def less(self, amount: int, unit: Unit) -> "Standing":
        """Return the standing after an amount is taken. Another unit leaves it as it is."""
        if unit != self.unit:
            return self
        return replace(self, remaining=max(self.remaining - amount, 0))


class Ledger:
    """Counts both in Redis and in this process.

    While Redis is unreachable, this gateway's own counts decide.
    """

    def __init__(self, redis: "Redis | None", local: MemoryStorage) -> None:
        self._redis = redis
        self._gateway_id = secrets.token_hex(8).encode()
        self._local = FixedWindowRateLimiter(local)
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
        self._unshared = Counter[tuple[_Count, int]]()
        """What Redis has missed, by the count and the end of its window."""

    async def standings(self, key: Key) -> list[Standing]:
        async def read(limiter: FixedWindowRateLimiter) -> list[Standing]:
            found = []
            for unit in _UNITS:
                for quota in _parse(getattr(key, unit)):
                    renews_at, remaining = await limiter.get_window_stats(quota, key.owner_id, unit)
                    if remaining == quota.amount:  # A window starts with its first use.
                        renews_at = time.time() + quota.get_expiry()
                    found.append(Standing(unit, quota, remaining, renews_at))
            return found

        await self._catch_up()
        shared = await self._ask_redis(lambda: read(self._shared), otherwise=None)
        return await read(self._local) if shared is None else shared

    async def spend(self, key: Key, unit: Unit, amount: int) -> bool:
        """Count an amount against the key's quotas. Return whether it was within all of them."""

        within = []
        for quota in _parse(getattr(key, unit)):
            count: _Count = quota, key.owner_id, unit
            here = await self._local.hit(*count, cost=amount)
            shared = await self._spend_in_redis(count, amount)
            if shared is None and self._redis:
                renews_at, _ = await self._local.get_window_stats(*count)
                self._unshared[count, round(renews_at)] += amount
            within.append(here if shared is None else shared)
        return all(within)

    async def share_reserved(self, key: Key, tokens: int) -> int:
        """Tell other gateways how many tokens this one reserves, and return how many they do."""

        async def exchange(redis: Any) -> int:
            name, now = f"{KEY_PREFIX}:reserved:{key.owner_id}", time.time()
            steps = redis.pipeline().hset(name, self._gateway_id, f"{tokens} {now}")
            *_, entries = await steps.expire(name, _LEASE_SECONDS).hgetall(name).execute()
            del entries[self._gateway_id]
            reserved = 0
            for gateway_id, entry in entries.items():
                amount, written_at = entry.split()
                if now - float(written_at) < _LEASE_SECONDS:
                    reserved += int(amount)
                else:
                    await redis.hdel(name, gateway_id)
            return reserved

        return await self._ask_redis(lambda: exchange(self._redis), otherwise=0)

    async def _spend_in_redis(self, count: _Count, amount: int) -> bool | None:
        return await self._ask_redis(lambda: self._shared.hit(*count, cost=amount), otherwise=None)

    async def _catch_up(self) -> None:
        """Tell Redis what was spent while it was away, in windows that have not ended."""
        while self._unshared:
            (count, renews_at), amount = self._unshared.popitem()
            if renews_at > time.time() and await self._spend_in_redis(count, amount) is None:
                self._unshared[count, renews_at] += amount
                return

    async def _ask_redis(self, ask: Callable[[], Awaitable[T]], otherwise: T) -> T:
        if self._redis is None or time.monotonic() < self._skip_redis_until:
            return otherwise
        try:
            async with asyncio.timeout(_PAUSE_SECONDS):
                answer = await ask()
        except Exception as error:  # Whatever is wrong with Redis, requests go on.
            if not self._skip_redis_until:
                log.warning(
                    "Redis does not answer (%s); quotas count this gateway alone",
                    type(error).__name__,
                )
            self._skip_redis_until = time.monotonic() + _PAUSE_SECONDS
            return otherwise
        self._skip_redis_until = 0
        return answer


@functools.lru_cache(maxsize=1024)
def _parse(quotas: str | None) -> list[RateLimitItem]:
    return parse_many(quotas) if quotas else []
