"""Records usage and its cost by day, caller, team and model, and adds it up."""

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date
from typing import Any, NamedTuple

from sqlalchemy import Connection, func, select

from corral.gateway.accounts.payers import Charge
from corral.gateway.storage import tables
from corral.quotas import NANO
from corral.runtime.database import Database

COUNTS = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens", "cost")


class _Entry(NamedTuple):
    """Under what a request is counted. What a caller does not have is ""."""

    day: str
    owner: str
    key: str
    person: str
    team: str
    model: str

    @classmethod
    def of(cls, charge: Charge) -> "_Entry":
        caller, payer = charge.payer.caller, charge.payer
        return cls(_today(), caller.id, caller.key, caller.person, payer.grant.team, payer.model)


Totals = dict[_Entry, Counter[str]]


class UsageLog:
    """Counts in memory, so that no request waits for the database.

    It saves this process's totals and not their changes, so saving twice counts nothing twice.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self.source = secrets.token_hex(8)
        self._running: dict[Charge, _Entry] = {}
        self._ended: Totals = defaultdict(Counter)
        self._unsaved: set[_Entry] = set()
        self._day = _today()
        """No total of an earlier day is kept."""

    def begin(self, charge: Charge) -> None:
        """Follow a request's usage as it grows, so that a crash does not lose a long answer's."""
        if self._database.exists:
            self._running[charge] = _Entry.of(charge)

    def end(self, charge: Charge, *, is_charged: bool) -> None:
        if entry := self._running.pop(charge, None):
            self._unsaved.add(entry)  # Even if it is waived, a part of it may have been saved.
            if is_charged:
                _count(self._ended[entry], charge)

    def add(self, connection: Connection, charges: Sequence[Charge]) -> None:
        """Count jobs' requests in the transaction that stores their results."""
        totals: Totals = defaultdict(Counter)
        for charge in charges:
            _count(totals[_Entry.of(charge)], charge)
        _write(connection, f"{self.source}-jobs", totals, adds=True)

    async def save(self) -> None:
        begun = {
            each: entry for each, entry in self._running.items() if each.usage.completion_tokens
        }
        entries, self._unsaved = self._unsaved | set(begun.values()), set()
        totals = {entry: self._ended[entry].copy() for entry in entries}
        for charge, entry in begun.items():
            _count(totals[entry], charge)
        try:
            if totals:
                await self._database.write(_write, self.source, totals, adds=False)
        except BaseException:
            self._unsaved |= entries
            raise
        self._forget_past_days()

    def _forget_past_days(self) -> None:
        in_use = (*self._unsaved, *self._running.values())
        first_day = min((entry.day for entry in in_use), default=_today())
        if first_day > self._day:
            self._day = first_day
            for entry in [entry for entry in self._ended if entry.day < first_day]:
                del self._ended[entry]


def read_usage(
    connection: Connection,
    owner: str | None,
    since: date | None,
    until: date | None,
    by: Sequence[str],
) -> list[dict[str, Any]]:
    """Return the sums for each group in `by`, of one owner or of all. Both days are included."""
    columns = tables.usage.c
    groups = [columns[name] for name in by]
    query = select(*groups, *(func.sum(columns[name]).label(name) for name in COUNTS))
    query = query.where(columns.requests > 0)
    if owner:
        query = query.where(columns.owner == owner)
    if since:
        query = query.where(columns.day >= since.isoformat())
    if until:
        query = query.where(columns.day <= until.isoformat())
    found = connection.execute(query.group_by(*groups)).mappings()
    rows = []
    # Sorted here, because PostgreSQL's order of text depends on its locale.
    for row in sorted(found, key=lambda row: [row[name] for name in by]):
        sums = {name: int(row[name]) for name in COUNTS}
        rows.append({name: row[name] or None for name in by} | sums | {"cost": sums["cost"] / NANO})
    return rows


def _today() -> str:
    return time.strftime("%Y-%m-%d", time.gmtime())


def _count(counts: Counter[str], charge: Charge) -> None:
    counts["requests"] += 1
    counts["prompt_tokens"] += charge.usage.prompt_tokens
    counts["completion_tokens"] += charge.usage.completion_tokens
    counts["cached_tokens"] += charge.usage.cached_tokens
    counts["cost"] += charge.payer.cost(charge.usage)


def _write(connection: Connection, source: str, totals: Totals, *, adds: bool) -> None:
    if not totals:
        return
    table, statement = tables.usage, tables.insert(connection, tables.usage)
    new = {name: statement.excluded[name] + (table.c[name] if adds else 0) for name in COUNTS}
    rows = []
    for entry, counts in totals.items():
        rows.append({**entry._asdict(), "source": source} | {name: counts[name] for name in COUNTS})
    connection.execute(
        statement.on_conflict_do_update(index_elements=table.primary_key, set_=new), rows
    )
