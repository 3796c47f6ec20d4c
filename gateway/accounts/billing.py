"""Counts a request's tokens against its quotas, in its usage and in the metrics."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from corral.errors import QuotaSpent, StoreUnavailable
from corral.gateway.accounts.callers import Allowance
from corral.gateway.accounts.counts import Count
from corral.gateway.accounts.database_counts import DatabaseCounts
from corral.gateway.accounts.ledger import Balance, Ledger, amounts_of
from corral.gateway.accounts.payers import Charge, Payer
from corral.gateway.accounts.quotas import Account, Amounts, Demand, Reservation, Verdict
from corral.gateway.accounts.receipts import add_receipt, settle_receipts
from corral.gateway.accounts.redis_counts import RedisCounts
from corral.gateway.accounts.usage import UsageLog
from corral.gateway.metrics import Metrics
from corral.gateway.output.stream import Usage
from corral.quotas import Unit
from corral.runtime.database import Database

if TYPE_CHECKING:
    from redis.asyncio import Redis

# A crash loses the counts of about this long.
_SAVE_PAUSE_SECONDS = 0.1


class Accounts:
    """A gateway's quotas and usage."""

    def __init__(
        self, database: Database, redis: "Redis | None", metrics: Metrics, quota_wait: float
    ) -> None:
        self._database = database
        self._metrics = metrics
        self.usage = UsageLog(database)
        self._counts = DatabaseCounts(database, self.usage.source)
        self._redis = RedisCounts(redis) if redis else None
        self._ledger = Ledger(self._counts, self._redis, database.exists)
        self._quota_wait = quota_wait
        self._by_id: dict[str, Account] = {}
        self._saving = asyncio.Lock()

    def of(self, allowance: Allowance) -> Account:
        if allowance.id not in self._by_id:
            self._by_id[allowance.id] = Account(allowance, self._ledger, self._quota_wait)
        account = self._by_id[allowance.id]
        account.allowance = allowance  # A file may have changed its quotas.
        return account

    def store(self, connection: Connection, charges: Sequence[Charge]) -> None:
        """Count jobs' requests in the transaction that stores their results."""
        self.usage.add(connection, charges)
        if amounts := _amounts(charges):
            self._counts.store_for_jobs(connection, amounts)
            if self._redis:
                add_receipt(connection, charges[0].id, amounts)

    async def note_stored(self, charges: Sequence[Charge]) -> None:
        """Count them in memory and in Redis too, once that transaction is committed."""
        for each in charges:
            self.count_in_metrics(each.payer.model, each.usage)
        if amounts := _amounts(charges):
            await self._ledger.note_stored(charges[0].id, amounts)

    def count_in_metrics(self, model: str, usage: Usage) -> None:
        amounts = {
            "prompt": usage.prompt_tokens,
            "completion": usage.completion_tokens,
            "cached": usage.cached_tokens,
        }
        for kind, amount in amounts.items():
            self._metrics.tokens.labels(model, kind).inc(amount)

    async def save(self) -> None:
        """Write the usage and the quotas' counts to the database."""
        async with self._saving:
            await self._counts.save()
            await self.usage.save()

    async def settle_receipts(self) -> None:
        """Tell Redis of the jobs' charges that it has missed."""
        if self._redis:
            from redis import RedisError

            with contextlib.suppress(RedisError):  # The ledger logs that it is away.
                await settle_receipts(self._database, self._redis)

    async def save_as_spent(self) -> None:
        """Save the counts as soon as they change, until cancelled. Redis has them at once."""
        while not self._redis:
            await self._counts.has_spent.wait()
            with contextlib.suppress(StoreUnavailable):
                await self._counts.save_spent()
            await asyncio.sleep(_SAVE_PAUSE_SECONDS)

    async def aclose(self) -> None:
        for account in self._by_id.values():
            await account.aclose()

    async def leave(self) -> None:
        """Tell other gateways that this one counts no more."""
        await self._counts.leave()


def _amounts(charges: Sequence[Charge]) -> dict[Count, int]:
    amounts = Counter[Count]()
    for charge in charges:
        used = charge.payer.amounts(charge.usage)
        for allowance in charge.payer.grant.allowances:
            amounts += amounts_of(allowance, {**used, "requests": 1})
    return amounts


class Bill:
    """What one request is charged. It is opened when work is sent, and settled at the end.

    A job's request may run more than once, so its bill only reserves. Whoever stores its result
    charges for it.
    """

    def __init__(self, accounts: Accounts, *, only_reserves: bool) -> None:
        self._accounts = accounts
        self._only_reserves = only_reserves
        self._reservations: list[tuple[Account, Reservation]] = []
        self._balances: list[Balance] = []
        self._is_counted = False
        """Whether the request has been counted against the quotas of requests."""
        self.charge: Charge | None = None
        """Its usage grows until the bill is settled."""

    @property
    def usage(self) -> Usage | None:
        return self.charge.usage if self.charge else None

    async def check(self, payer: Payer) -> None:
        """Raise `QuotaSpent` for a request that would be refused, before costly work is done."""
        if not self._is_counted:
            self._balances = []
            for account in map(self._accounts.of, payer.grant.allowances):
                self._accept(await account.check(has_price=_has_price(payer)))

    async def open(self, payer: Payer, usage: Usage, demand: Demand) -> None:
        """Admit the request under all of its quotas, or raise `QuotaSpent`.

        A request that sends work twice is counted once, and pays for the later work alone.
        """
        self.waive()
        if payer.grant.allowances:
            await self._reserve(payer, usage, demand)
        self.charge = Charge(payer, usage)
        self._is_counted = True
        if not self._only_reserves:
            self._accounts.usage.begin(self.charge)

    def tightest_quotas(self) -> list[Balance]:
        """Return, for requests and for tokens, the quota of which least is left now."""
        used = self.usage.total_tokens if self.usage else 0
        balances = [each.less(used, "tokens") for each in self._balances if each.unit != "budget"]
        balances.sort(key=lambda each: (each.remaining, -each.renews_at), reverse=True)
        return list({balance.unit: balance for balance in balances}.values())

    def waive(self) -> None:
        """Charge no tokens for the work that was sent."""
        if self.charge:
            self._accounts.usage.end(self.charge, is_charged=False)
        self.charge = None
        self._release({})

    def settle(self) -> None:
        """Charge the tokens that were used."""
        charge = self.charge
        self._release(charge.payer.amounts(charge.usage) if charge else {})
        if charge and not self._only_reserves:
            self._accounts.usage.end(charge, is_charged=True)
            self._accounts.count_in_metrics(charge.payer.model, charge.usage)

    async def _reserve(self, payer: Payer, usage: Usage, demand: Demand) -> None:
        def used() -> Amounts:
            # Until its first token is made, the request may yet be refused.
            return payer.amounts(usage) if usage.completion_tokens else {}

        demands = _demands(payer, usage, demand)
        is_new = self._only_reserves or not self._is_counted
        self._balances, admitted = [], []
        try:
            for account in map(self._accounts.of, payer.grant.allowances):
                reservation = Reservation(demands, used, is_for_job=self._only_reserves)
                self._reservations.append((account, reservation))
                self._accept(await account.admit(reservation, is_new_request=is_new))
                admitted.append(account)
        except QuotaSpent:
            if is_new and not self._only_reserves:
                for account in admitted:
                    await account.refund_request()
            raise

    def _accept(self, verdict: Verdict) -> None:
        if verdict.refusal:
            self._balances = verdict.balances
            raise verdict.refusal
        self._balances += verdict.balances

    def _release(self, used: Amounts) -> None:
        for account, reservation in self._reservations:
            account.release(reservation, used)
        self._reservations.clear()


def _has_price(payer: Payer) -> bool:
    """Return whether budgets apply. A model that costs nothing answers when they are spent."""
    return bool(payer.price and (payer.price.input or payer.price.output or payer.price.cached))


def _demands(payer: Payer, usage: Usage, tokens: Demand) -> dict[Unit, Demand]:
    """Return the most that a request can use of each unit, before it has made a token."""
    if not (_has_price(payer) and tokens.total):
        return {"tokens": tokens}
    most = payer.cost(Usage(usage.prompt_tokens, tokens.total - usage.prompt_tokens))
    return {"tokens": tokens, "budget": Demand(most, most * tokens.one_answer // tokens.total)}
