"""Removes what has expired or been deleted, in steps so small that no other write waits long."""

import time
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, LargeBinary, Table, delete, exists, func, literal, or_, select

from corral.gateway.storage import tables
from corral.gateway.storage.tables import discarded, insert, jobs
from corral.runtime.database import Queries

_WITH_PARTS = (tables.files, tables.batches, tables.background_responses)
_WITH_IDS = (*_WITH_PARTS, tables.responses, tables.battles)
_PARTS = (tables.file_parts, tables.batch_lines, tables.response_events)
# Where SQLite erases what it deletes, a step needs as much room in its log as it frees.
_BYTES_IN_A_STEP = 2**20
_PARTS_IN_A_STEP = 1000
_ROWS_IN_A_STEP = 200


def discard_parts(connection: Connection, thing_id: str) -> None:
    """Have the next sweep remove a thing's parts."""
    connection.execute(insert(connection, discarded).on_conflict_do_nothing(), {"id": thing_id})


def discard(connection: Connection, table: Table, thing_id: str) -> None:
    """Delete a thing now, and its parts in the next sweep."""
    connection.execute(delete(table).where(table.c.id == thing_id))
    discard_parts(connection, thing_id)


def withdraw(connection: Connection, job_ids: Collection[str]) -> None:
    """Delete jobs with all that was stored for them."""
    connection.execute(delete(jobs).where(jobs.c.id.in_(job_ids)))
    for job_id in job_ids:
        discard(connection, tables.batches, job_id)
        discard(connection, tables.background_responses, job_id)


def expire_all(connection: Connection, owner: str) -> None:
    """End an owner's jobs, and have their files, batches and responses expire now."""
    connection.execute(delete(jobs).where(jobs.c.owner == owner))
    for table in (*_WITH_PARTS, tables.responses):
        connection.execute(table.update().where(table.c.owner == owner).values(expires=0))


def remove_parts(connection: Connection, thing_id: str) -> bool:
    """Remove the last parts of a thing. Return whether it had any."""
    for table in _PARTS:
        is_its = table.c.id == thing_id
        blobs = [column for column in table.c if isinstance(column.type, LargeBinary)]
        size = sum((func.coalesce(func.length(blob), 0) for blob in blobs), literal(0))
        last = select(table.c.number, size).where(is_its).order_by(table.c.number.desc())
        if numbers := _one_step(connection.execute(last.limit(_PARTS_IN_A_STEP)).all()):
            connection.execute(delete(table).where(is_its, table.c.number >= numbers[-1]))
            return True
    return False


async def sweep(database: Queries) -> None:
    """Remove everything that is due."""
    # An empty write would succeed on a full disk, and report the database as working.
    if not await database.read(_is_anything_due):
        return
    for step in (_discard_expired, _remove_discarded):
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
        size = table.c.get("size", literal(0))
        expired = select(table.c.id, size).where(
            table.c.expires < now, table.c.id.not_in(select(jobs.c.id))
        )
        expired = expired.limit(_ROWS_IN_A_STEP).with_for_update(skip_locked=True)
        ids = _one_step(connection.execute(expired).all())
        connection.execute(delete(table).where(table.c.id.in_(ids)))
        for thing_id in ids if table in _WITH_PARTS else ():
            discard_parts(connection, thing_id)
        found |= bool(ids)
    return found


def _remove_discarded(connection: Connection) -> bool:
    in_use = select(jobs.c.file_id).where(jobs.c.file_id.is_not(None))
    unused = select(discarded.c.id).where(discarded.c.id.not_in(in_use))
    thing_id = connection.scalar(unused.limit(1).with_for_update(skip_locked=True))
    if thing_id is None:
        return False
    if not remove_parts(connection, thing_id):
        connection.execute(delete(discarded).where(discarded.c.id == thing_id))
    return True


def _one_step(rows: Sequence[Sequence[Any]]) -> list[Any]:
    """Of rows that hold a key and a size, return the first keys, until they fill a step."""
    keys, total = [], 0
    for key, size in rows:
        if total >= _BYTES_IN_A_STEP:
            break
        keys.append(key)
        total += size
    return keys
