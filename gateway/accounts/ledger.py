"""Keeps the counts behind quotas: what each key has spent, and what gateways reserve for it."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from limits import RateLimitItem

from corral.gateway.accounts.counts import UNITS, Count, Spent, Unit
from corral.gateway.accounts.database_counts import DatabaseCounts
from corral.gateway.accounts.keys import Key
from corral.gateway.accounts.redis_counts import RedisCounts

log = logging.getLogger(__name__)

T = TypeVar("T")
SharedCounts = DatabaseCounts | RedisCounts

_PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class Balance:
    """What is left of one of a key's quotas."""

    unit: Unit
    quota: RateLimitItem
    remaining: int
    renews_at: float

    @property
    def renews_in(self) -> int:
        return max(math.ceil(self.renews_at - time.time()), 1)

    def less(self, amount: int, unit: Unit) -> "Balance":
        """Return the standing after an amount is taken. Another unit leaves it as it is."""
        if unit != self.unit:
            return self
        return replace(self, remaining=max(self.remaining - amount, 0))


class Ledger:
    """Counts in this process, and shares its counts through Redis or else the database.

    While that is unreachable, what this gateway knows decides.
    """

    def __init__(self, own: DatabaseCounts, redis: RedisCounts | None, has_database: bool) -> None:
        self._own = own
        self._redis = redis
        self._shares_database = has_database and not redis
        self._alone_until = 0.0

    async def standings(self, key: Key) -> list[Balance]:
        totals = await self.spend(amounts_of(key, tokens=0, requests=0))
        standings = []
        for unit in UNITS:
            for quota in key.quotas(unit):
                spent = totals[Count(key.owner_id, unit, quota.get_expiry())]
                remaining = max(quota.amount - spent.amount, 0)
                standings.append(Balance(unit, quota, remaining, spent.expires))
        return standings

    async def spend_request(self, key: Key) -> bool:
        """Count a request if all of the key's quotas have room for it. Return whether they had."""
        amounts = amounts_of(key, requests=1)
        totals = await self.spend(amounts)
        for quota in key.quotas("requests"):
            if totals[Count(key.owner_id, "requests", quota.get_expiry())].amount > quota.amount:
                await self.spend(dict.fromkeys(amounts, -1))
                return False
        return True

    async def share_reserved(self, key: Key, unit: Unit, amount: int) -> int:
        """Tell other gateways how much this one reserves, and return how much they do."""
        if self._shares_database:
            self._own.note_reserved(key.owner_id, unit, amount)
        others = await self._ask(lambda shared: shared.share_reserved(key.owner_id, unit, amount))
        return others or 0

    async def spend(
        self, amounts: dict[Count, int], *, is_stored: bool = False
    ) -> dict[Count, Spent]:
        """Count amounts, and return the totals. With `is_stored`, the database has them already."""
        if not amounts:
            return {}
        changes = {count: amount for count, amount in amounts.items() if amount}
        for count, amount in changes.items():
            self._own.spend(count, amount, is_stored=is_stored)
        if totals := await self._ask(lambda shared: shared.add(amounts)):
            return totals
        totals = {count: self._own.total(count) for count in amounts}
        if self._redis:
            for count, amount in changes.items():
                self._redis.note_missed(count, amount, totals[count].expires)
        return totals

    async def _ask(self, question: Callable[[SharedCounts], Awaitable[T]]) -> T | None:
        """Return the shared store's answer, or None if this gateway is or has to do alone."""
        shared: SharedCounts | None = self._redis
        if self._shares_database:
            await self._own.join()
            shared = self._own if self._own.has_company else None
        if shared is None or time.monotonic() < self._alone_until:
            return None
        try:
            async with asyncio.timeout(_PAUSE_SECONDS):
                answer = await question(shared)
        except Exception as error:  # Whatever is wrong with the store, requests go on.
            if not self._alone_until:
                store = "Redis" if self._redis else "The database"
                cause = type(error).__name__
                log.warning(
                    "%s does not answer (%s); quotas count this gateway alone", store, cause
                )
            self._alone_until = time.monotonic() + _PAUSE_SECONDS
            return None
        self._alone_until = 0
        return answer


def amounts_of(key: Key, **amounts: int) -> dict[Count, int]:
    """Return the amount of each named unit, for each count that the key's quotas need."""
    return {
        Count(key.owner_id, unit, quota.get_expiry()): amounts[unit]
        for unit in UNITS
        if unit in amounts
        for quota in key.quotas(unit)
    }
