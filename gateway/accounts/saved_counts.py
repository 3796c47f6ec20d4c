"""Keeps a gateway's quota counts in the database, so that a restart does not reset them."""

import time
from typing import NamedTuple

from limits.aio.storage import MemoryStorage
from sqlalchemy import Connection, func, select

from corral.gateway.storage.tables import insert, quota_counts
from corral.runtime.database import Database


class Spent(NamedTuple):
    """What was counted against a quota in the window that ends at `expires`."""

    amount: int
    expires: float


class SavedCounts(MemoryStorage):
    """Counts in memory, beginning from what earlier gateways had counted."""

    STORAGE_SCHEME = []

    def __init__(self, database: Database, source: str) -> None:
        super().__init__()
        self._database, self._source = database, source
        self._is_restored = False
        self._own: dict[str, Spent] = {}
        self._saved: dict[str, Spent] = {}

    async def incr(self, key: str, expiry: float, amount: int = 1) -> int:
        total = await super().incr(key, expiry, amount)
        expires, earlier = await self.get_expiry(key), self._own.get(key)
        before = earlier.amount if earlier and earlier.expires == expires else 0
        self._own[key] = Spent(before + amount, expires)
        return total

    async def save(self) -> None:
        """Save what this process has counted. The first call to succeed also restores."""
        if not self._is_restored:
            earlier = await self._database.read(_read)
            if not self._is_restored:
                self._is_restored = True
                for name, spent in earlier.items():
                    await super().incr(name, spent.expires - time.time(), spent.amount)
        if changed := dict(self._own.items() - self._saved.items()):
            await self._database.write(_write, self._source, changed)
            self._saved |= changed


def _read(connection: Connection) -> dict[str, Spent]:
    columns = quota_counts.c
    query = select(columns.name, func.sum(columns.amount), func.min(columns.expires))
    rows = connection.execute(query.where(columns.expires > time.time()).group_by(columns.name))
    return {name: Spent(int(amount), expires) for name, amount, expires in rows}


def _write(connection: Connection, source: str, counts: dict[str, Spent]) -> None:
    statement = insert(connection, quota_counts)
    new = {name: statement.excluded[name] for name in Spent._fields}
    connection.execute(
        statement.on_conflict_do_update(index_elements=quota_counts.primary_key, set_=new),
        [{"name": name, "source": source, **spent._asdict()} for name, spent in counts.items()],
    )
