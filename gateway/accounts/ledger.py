"""Keeps the counts behind quotas: what has been spent, and what gateways reserve."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from corral.gateway.accounts.callers import Allowance
from corral.gateway.accounts.counts import Count, Spent
from corral.gateway.accounts.database_counts import DatabaseCounts
from corral.gateway.accounts.redis_counts import RedisCounts
from corral.quotas import Quota, Unit

log = logging.getLogger(__name__)

T = TypeVar("T")
SharedCounts = DatabaseCounts | RedisCounts

_PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class Balance:
    """What is left of one quota."""

    allowance: Allowance
    quota: Quota
    remaining: int
    renews_at: float

    @property
    def unit(self) -> Unit:
        return self.quota.unit

    @property
    def renews_in(self) -> int:
        return max(math.ceil(self.renews_at - time.time()), 1)

    def less(self, amount: int, unit: Unit) -> "Balance":
        """Return the balance after an amount is taken. Another unit leaves it as it is."""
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

    async def balances(self, allowance: Allowance) -> list[Balance]:
        totals = await self.spend({_count(allowance, quota): 0 for quota in allowance.quotas})
        balances = []
        for quota in allowance.quotas:
            spent = totals[_count(allowance, quota)]
            remaining = max(quota.amount - spent.amount, 0)
            balances.append(Balance(allowance, quota, remaining, spent.expires))
        return balances

    async def spend_request(self, allowance: Allowance) -> bool:
        """Count a request if all of the quotas have room for it. Return whether they had."""
        totals = await self.spend(amounts_of(allowance, {"requests": 1}))
        for quota in allowance.quotas:
            if quota.unit == "requests" and totals[_count(allowance, quota)].amount > quota.amount:
                await self.refund_request(allowance)
                return False
        return True

    async def refund_request(self, allowance: Allowance) -> None:
        await self.spend(amounts_of(allowance, {"requests": -1}))

    async def share_reserved(self, allowance: Allowance, unit: Unit, amount: int) -> int:
        """Tell other gateways how much this one reserves, and return how much they do."""
        if self._shares_database:
            self._own.note_reserved(allowance.id, unit, amount)
        others = await self._ask(lambda shared: shared.share_reserved(allowance.id, unit, amount))
        return others or 0

    async def note_stored(self, receipt: str, amounts: dict[Count, int]) -> None:
        """Count amounts that a job has stored in the database, under `receipt`."""
        for count, amount in amounts.items():
            self._own.spend(count, amount, is_stored=True)
        if redis := self._redis:  # If it is away, it is told from the stored receipt.
            await self._ask(lambda _: redis.add_once(receipt, amounts))

    async def spend(self, amounts: dict[Count, int]) -> dict[Count, Spent]:
        """Count amounts, and return the totals."""
        if not amounts:
            return {}
        changes = {count: amount for count, amount in amounts.items() if amount}
        for count, amount in changes.items():
            self._own.spend(count, amount)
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


def amounts_of(allowance: Allowance, amounts: Mapping[Unit, int]) -> dict[Count, int]:
    """Return the amount of each given unit, for each count that the quotas need."""
    quotas = [quota for quota in allowance.quotas if quota.unit in amounts]
    return {_count(allowance, quota): amounts[quota.unit] for quota in quotas}


def _count(allowance: Allowance, quota: Quota) -> Count:
    return Count(allowance.id, quota.unit, quota.seconds)
