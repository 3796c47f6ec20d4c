"""Keeps quotas' counts in memory and in the database, where other gateways see them.

Each gateway process is a source, and writes only its own rows. One that is alone decides from
memory, and saves each change soon after. One that has company saves and reads for each decision.
"""

import asyncio
import math
import time
from collections.abc import Collection, Mapping
from contextlib import suppress

from sqlalchemy import Connection, case, func, select

from corral.errors import StoreUnavailable
from corral.gateway.accounts.counts import RESERVATION_SECONDS, Count, Spent
from corral.gateway.storage.tables import insert, quota_counts
from corral.quotas import Unit
from corral.runtime.database import Database

# A gateway that enforces quotas keeps a row of this name.
_PRESENCE = "gateway"
# By then, a gateway that was alone has saved its counts and noticed the newcomer.
_JOINING_SECONDS = 1.5


class DatabaseCounts:
    """This gateway's counts, and the others' as they were last read."""

    def __init__(self, database: Database, source: str) -> None:
        self._database = database
        self._source, self._jobs_source = source, f"{source}-jobs"
        self._own: dict[str, Spent] = {}
        self._unsaved: set[str] = set()
        self._of_jobs: dict[str, Spent] = {}
        """What this gateway's jobs have stored with their results."""
        self._others: dict[str, Spent] = {}
        self._saving = asyncio.Lock()
        self._is_restored = False
        self._joining: asyncio.Task[None] | None = None
        self._last_exchange = -math.inf
        self.has_company = False
        self.has_spent = asyncio.Event()
        """Is set when there is a new amount to save."""

    def total(self, count: Count) -> Spent:
        """Return a count as far as this gateway knows it."""
        now, name = time.time(), count.name
        known = (each.get(name) for each in (self._own, self._of_jobs, self._others))
        parts = [part for part in known if part and part.expires > now]
        expires = min((part.expires for part in parts), default=now + count.seconds)
        return Spent(sum(part.amount for part in parts), expires)

    def spend(self, count: Count, amount: int, *, is_stored: bool = False) -> None:
        """Count an amount in memory. With `is_stored`, `store_for_jobs` has written it already."""
        counts = self._of_jobs if is_stored else self._own
        expires = self.total(count).expires
        earlier = counts.get(count.name)
        if earlier and earlier.expires > time.time():
            amount += earlier.amount
        counts[count.name] = Spent(amount, expires)
        if not is_stored:
            self._unsaved.add(count.name)
            self.has_spent.set()

    def store_for_jobs(self, connection: Connection, amounts: Mapping[Count, int]) -> None:
        """Count amounts in the transaction that stores jobs' results."""
        rows = {each.name: Spent(amounts[each], self.total(each).expires) for each in amounts}
        _write(connection, self._jobs_source, rows, adds=True)

    async def join(self) -> None:
        """Make this gateway known to others that enforce quotas, and learn their counts."""
        if not self._joining:
            self._joining = asyncio.create_task(self._join())
        if not self._joining.done():
            await asyncio.wait([self._joining])

    async def add(self, amounts: Mapping[Count, int]) -> dict[Count, Spent]:
        """Return the totals of all gateways. The amounts have been spent here already."""
        await self._exchange([count.name for count in amounts])
        return {count: self.total(count) for count in amounts}

    async def share_reserved(self, owner: str, unit: Unit, amount: int) -> int:
        name = self.note_reserved(owner, unit, amount)
        await self._exchange([name])
        return self._others[name].amount if name in self._others else 0

    def note_reserved(self, owner: str, unit: Unit, amount: int) -> str:
        """Keep what this gateway reserves for the next save, and return its row's name."""
        name = f"{owner}/{unit}/reserved"
        if amount or (name in self._own and self._own[name].amount):
            self._set(name, amount, RESERVATION_SECONDS)
        return name

    async def save(self) -> None:
        """Save what has changed, and look for company. The first call also restores the counts."""
        if not self._joining:
            await self._exchange([] if self._is_restored else None)
            self._is_restored = True
            return
        self._set(_PRESENCE, 1, RESERVATION_SECONDS)
        # Others may have come and gone while the database was away.
        is_current = time.monotonic() - self._last_exchange < RESERVATION_SECONDS
        await self._exchange([_PRESENCE] if is_current else None)
        self._last_exchange = time.monotonic()
        if self.has_company and _PRESENCE not in self._others:
            await self._exchange(None)
        self.has_company = _PRESENCE in self._others

    async def save_spent(self) -> None:
        self.has_spent.clear()
        await self._exchange([])

    async def leave(self) -> None:
        """Save for the last time, so that other gateways need not wait for this one."""
        if self._joining:
            self._joining.cancel()
            self._set(_PRESENCE, 0, 0)
        await self._exchange([])

    async def _join(self) -> None:
        with suppress(StoreUnavailable, TimeoutError):  # The next save tries again.
            async with asyncio.timeout(_JOINING_SECONDS):
                await self.save()
        if self.has_company:
            await asyncio.sleep(_JOINING_SECONDS)

    def _set(self, name: str, amount: int, seconds: float) -> None:
        self._own[name] = Spent(amount, time.time() + seconds)
        self._unsaved.add(name)

    async def _exchange(self, names: Collection[str] | None) -> None:
        """Save, and then read what others have under these names, or with None, under all.

        Of two gateways that do so at once, at least one sees what the other has saved.
        """
        async with self._saving:
            rows = {name: self._own[name] for name in self._unsaved}
            if rows:
                await self._database.write(_write, self._source, rows, adds=False)
                self._unsaved -= {name for name in rows if self._own[name] == rows[name]}
        if names is None or names:
            found = await self._database.read(_read, [self._source, self._jobs_source], names)
            for name in list(self._others) if names is None else names:
                self._others.pop(name, None)
            self._others |= found


def _read(
    connection: Connection, without: list[str], names: Collection[str] | None
) -> dict[str, Spent]:
    columns = quota_counts.c
    query = select(columns.name, func.sum(columns.amount), func.min(columns.expires))
    query = query.where(columns.expires > time.time(), columns.source.not_in(without))
    if names is not None:
        query = query.where(columns.name.in_(names))
    rows = connection.execute(query.group_by(columns.name))
    return {name: Spent(int(amount), expires) for name, amount, expires in rows}


def _write(connection: Connection, source: str, rows: dict[str, Spent], *, adds: bool) -> None:
    if not rows:
        return
    statement, stored = insert(connection, quota_counts), quota_counts.c
    earlier = case((stored.expires > time.time(), stored.amount), else_=0) if adds else 0
    new = {"amount": statement.excluded.amount + earlier, "expires": statement.excluded.expires}
    connection.execute(
        statement.on_conflict_do_update(index_elements=quota_counts.primary_key, set_=new),
        [{"name": name, "source": source, **spent._asdict()} for name, spent in rows.items()],
    )
