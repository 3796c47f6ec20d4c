"""Removes what has expired or been deleted, in steps so small that no other write waits long."""

import time

from sqlalchemy import Connection, Table, delete, exists, or_, select

from corral.gateway.storage import tables
from corral.gateway.storage.tables import discarded, insert, jobs
from corral.runtime.database import Database

_WITH_PARTS = (tables.files, tables.batches, tables.background_responses)
_WITH_IDS = (*_WITH_PARTS, tables.responses, tables.battles)
_PARTS_IN_A_STEP = {tables.file_parts: 16, tables.batch_lines: 1000, tables.response_events: 1000}
_ROWS_IN_A_STEP = 200


def discard_parts(connection: Connection, thing_id: str) -> None:
    """Have the next sweep remove a thing's parts."""
    connection.execute(insert(connection, discarded).on_conflict_do_nothing(), {"id": thing_id})


def discard(connection: Connection, table: Table, thing_id: str) -> None:
    """Delete a thing now, and its parts in the next sweep."""
    connection.execute(delete(table).where(table.c.id == thing_id))
    discard_parts(connection, thing_id)


async def sweep(database: Database) -> None:
    """Remove everything that is due."""
    # An empty write would succeed on a full disk, and report the database as working.
    if not await database.read(_is_anything_due):
        return
    for step in (_discard_expired, _remove_parts):
        while await database.write(step):
            pass


def _is_anything_due(connection: Connection) -> bool:
    expiring = (*_WITH_IDS, tables.quota_counts)
    expired = (exists().where(table.c.expires < time.time()) for table in expiring)
    return bool(connection.scalar(select(or_(select(discarded).exists(), *expired))))


def _discard_expired(connection: Connection) -> bool:
    now, found = time.time(), False
    connection.execute(delete(tables.quota_counts).where(tables.quota_counts.c.expires < now))
    for table in _WITH_IDS:
        expired = select(table.c.id).where(
            table.c.expires < now, table.c.id.not_in(select(jobs.c.id))
        )
        expired = expired.limit(_ROWS_IN_A_STEP).with_for_update(skip_locked=True)
        ids = list(connection.scalars(expired))
        connection.execute(delete(table).where(table.c.id.in_(ids)))
        for thing_id in ids if table in _WITH_PARTS else ():
            discard_parts(connection, thing_id)
        found |= bool(ids)
    return found


def _remove_parts(connection: Connection) -> bool:
    in_use = select(jobs.c.file_id).where(jobs.c.file_id.is_not(None))
    unused = select(discarded.c.id).where(discarded.c.id.not_in(in_use))
    thing_id = connection.scalar(unused.limit(1).with_for_update(skip_locked=True))
    if thing_id is None:
        return False
    for table, count in _PARTS_IN_A_STEP.items():
        is_its = table.c.id == thing_id
        some = select(table.c.number).where(is_its).limit(count)
        if (
            connection.execute(delete(table).where(is_its, table.c.number.in_(some))).rowcount
            == count
        ):
            return True
    connection.execute(delete(discarded).where(discarded.c.id == thing_id))
    return True
