"""Records usage by key, model and day, and adds it up."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from datetime import date
from typing import Any, NamedTuple

from sqlalchemy import Connection, func, select

from corral.gateway.output.stream import Usage
from corral.gateway.storage import tables
from corral.runtime.database import Database

COUNTS = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens")


class UsageEntry(NamedTuple):
    """Under what a request is counted."""

    day: str
    owner: str
    key: str
    """The key's name, or "" for a gateway without keys."""
    model: str

    @classmethod
    def today(cls, owner: str, key: str, model: str) -> "UsageEntry":
        return cls(time.strftime("%Y-%m-%d", time.gmtime()), owner, key, model)


Totals = dict[UsageEntry, Counter[str]]


class UsageLog:
    """Counts in memory, so that no request waits for the database.

    It saves this process's totals and not their changes, so saving twice counts nothing twice.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self.source = secrets.token_hex(8)
        self._running: dict[object, tuple[UsageEntry, Usage]] = {}
        self._ended: Totals = {}
        self._saved: Totals = {}

    def begin(self, request: object, entry: UsageEntry, usage: Usage) -> None:
        """Follow a request's usage as it grows, so that a crash does not lose a long answer's."""
        if self._database.exists:
            self._running[request] = entry, usage

    def end(self, request: object, *, is_charged: bool) -> None:
        if (running := self._running.pop(request, None)) and is_charged:
            _count(self._ended, *running)

    def add(self, connection: Connection, charges: Sequence[tuple[UsageEntry, Usage]]) -> None:
        """Count jobs' requests in the transaction that stores their results."""
        totals: Totals = {}
        for charge in charges:
            _count(totals, *charge)
        _write(connection, f"{self.source}-jobs", totals, adds=True)

    async def save(self) -> None:
        totals = {entry: counts.copy() for entry, counts in self._ended.items()}
        for entry, usage in self._running.values():
            if usage.completion_tokens:
                _count(totals, entry, usage)
        changed = {entry: new for entry, new in totals.items() if new != self._saved.get(entry)}
        if changed:
            await self._database.write(_write, self.source, changed, adds=False)
            self._saved |= changed
        today = UsageEntry.today("", "", "").day
        running = {entry for entry, _ in self._running.values()}
        for entry, counts in list(self._ended.items()):
            if entry.day < today and entry not in running and counts == self._saved.get(entry):
                del self._ended[entry], self._saved[entry]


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
    if owner:
        query = query.where(columns.owner == owner)
    if since:
        query = query.where(columns.day >= since.isoformat())
    if until:
        query = query.where(columns.day <= until.isoformat())
    rows = connection.execute(query.group_by(*groups)).mappings()
    # Sorted here, because PostgreSQL's order of text depends on its locale.
    return [
        {name: row[name] or None for name in by} | {name: int(row[name] or 0) for name in COUNTS}
        for row in sorted(rows, key=lambda row: [row[name] for name in by])
    ]


def _count(totals: Totals, entry: UsageEntry, usage: Usage) -> None:
    if (counts := totals.get(entry)) is None:
        counts = totals[entry] = Counter()
    counts["requests"] += 1
    counts["prompt_tokens"] += usage.prompt_tokens
    counts["completion_tokens"] += usage.completion_tokens
    counts["cached_tokens"] += usage.cached_tokens


def _write(connection: Connection, source: str, totals: Totals, *, adds: bool) -> None:
    if not totals:
        return
    table, statement = tables.usage, tables.insert(connection, tables.usage)
    new = {name: statement.excluded[name] + (table.c[name] if adds else 0) for name in COUNTS}
    connection.execute(
        statement.on_conflict_do_update(index_elements=table.primary_key, set_=new),
        [{**entry._asdict(), "source": source, **counts} for entry, counts in totals.items()],
    )
