"""Counts a request's tokens against its key's quotas, in its usage and in the metrics."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from sqlalchemy import Connection

from corral.gateway.accounts.counts import Count
from corral.gateway.accounts.database_counts import DatabaseCounts
from corral.gateway.accounts.keys import Key
from corral.gateway.accounts.ledger import Balance, Ledger, amounts_of
from corral.gateway.accounts.quotas import Account, Demand, Reservation, Verdict
from corral.gateway.accounts.redis_counts import RedisCounts
from corral.gateway.accounts.usage import UsageEntry, UsageLog
from corral.gateway.metrics import Metrics
from corral.gateway.output.stream import Usage
from corral.runtime.database import Database

if TYPE_CHECKING:
    from redis.asyncio import Redis

ANYONE = "anyone"
"""The owner of what is stored at a gateway without keys."""


class Charge(NamedTuple):
    """What a job's request has used."""

    key: Key | None
    entry: UsageEntry
    usage: Usage


class Accounts:
    """A gateway's quotas and usage."""

    def __init__(
        self, database: Database, redis: "Redis | None", metrics: Metrics, quota_wait: float
    ) -> None:
        self._metrics = metrics
        self.usage = UsageLog(database)
        self._counts = DatabaseCounts(database, self.usage.source)
        self._ledger = Ledger(self._counts, RedisCounts(redis) if redis else None, database.exists)
        self._quota_wait = quota_wait
        self._by_owner: dict[str, Account] = {}
        self._saving = asyncio.Lock()

    def of_key(self, key: Key | None) -> Account | None:
        """Return a key's account, or None if it has no quota."""
        if not (key and (key.tokens or key.requests)):
            return None
        if key.owner_id not in self._by_owner:
            self._by_owner[key.owner_id] = Account(key, self._ledger, self._quota_wait)
        account = self._by_owner[key.owner_id]
        account.key = key  # The key file may have changed its quotas.
        return account

    def store(self, connection: Connection, charges: Sequence[Charge]) -> None:
        """Count jobs' requests in the transaction that stores their results."""
        self.usage.add(connection, [(each.entry, each.usage) for each in charges])
        self._counts.store_for_jobs(connection, _amounts(charges))

    async def note_stored(self, charges: Sequence[Charge]) -> None:
        """Count them in memory and in Redis too, once that transaction is committed."""
        for each in charges:
            self.count_in_metrics(each.entry.model, each.usage)
        await self._ledger.spend(_amounts(charges), is_stored=True)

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

    async def aclose(self) -> None:
        for account in self._by_owner.values():
            await account.aclose()

    async def leave(self) -> None:
        """Tell other gateways that this one counts no more."""
        await self._counts.leave()


def _amounts(charges: Sequence[Charge]) -> dict[Count, int]:
    amounts = Counter[Count]()
    for key, _, usage in charges:
        if key:
            amounts.update(amounts_of(key, requests=1, tokens=usage.total_tokens))
    return amounts


class Bill:
    """What one request is charged. It is opened when work is sent, and settled at the end.

    A job's request may run more than once, so its bill only reserves. Whoever stores its result
    charges for it.
    """

    def __init__(self, accounts: Accounts, *, only_reserves: bool) -> None:
        self._accounts = accounts
        self._only_reserves = only_reserves
        self._account: Account | None = None
        self._reservation: Reservation | None = None
        self._standings: list[Balance] = []
        self.is_counted = False
        """Whether the request has been counted against its key's quota of requests."""
        self.model = ""
        self.usage: Usage | None = None

    async def check(self, key: Key | None) -> None:
        """Raise `QuotaSpent` for a key that would be refused, before costly work is done for it."""
        if not self.is_counted and (account := self._accounts.of_key(key)):
            self._accept(await account.check())

    async def open(self, key: Key | None, model: str, usage: Usage, demand: Demand) -> None:
        """Admit the request under its key's quotas, or raise `QuotaSpent`.

        `usage` may grow until the bill is settled. A request that sends work twice is counted
        once, and pays for the later work alone.
        """
        self.waive()
        if account := self._accounts.of_key(key):
            self._account = account
            self._reservation = Reservation(demand, usage, is_for_job=self._only_reserves)
            is_new = self._only_reserves or not self.is_counted
            self._accept(await account.admit(self._reservation, is_new_request=is_new))
        self.model, self.usage = model, usage
        self.is_counted = True
        if not self._only_reserves:
            owner, name = (key.owner_id, key.name) if key else (ANYONE, "")
            self._accounts.usage.begin(self, UsageEntry.today(owner, name, model), usage)

    def tightest_quotas(self) -> list[Balance]:
        """Return, for requests and for tokens, the quota of which least is left now."""
        used = self.usage.total_tokens if self.usage else 0
        standings = [each.less(used, "tokens") for each in self._standings]
        standings.sort(key=lambda each: (each.remaining, -each.renews_at), reverse=True)
        return list({standing.unit: standing for standing in standings}.values())

    def waive(self) -> None:
        """Charge no tokens for the work that was sent."""
        self.usage = None
        self._release()

    def settle(self) -> None:
        """Charge the tokens that were used."""
        self._release()
        if self.usage and not self._only_reserves:
            self._accounts.count_in_metrics(self.model, self.usage)

    def _accept(self, verdict: Verdict) -> None:
        self._standings = verdict.standings
        if verdict.refusal:
            raise verdict.refusal

    def _release(self) -> None:
        self._accounts.usage.end(self, is_charged=self.usage is not None)
        if self._account and self._reservation:
            self._account.release(self._reservation, self.usage.total_tokens if self.usage else 0)
