"""Stored responses in the database."""

import time
from collections.abc import Sequence

import sqlalchemy
from sqlalchemy import Connection, select

from corral.gateway.storage.owned import owned_by, used_bytes
from corral.gateway.storage.tables import background_responses, insert, responses

_OLDEST_AT_ONCE = 100


def put(
    connection: Connection,
    records: Sequence[tuple[str, str, bytes | None]],
    room: int,
    seconds: int,
) -> None:
    """Store records by their owners and ids. Each owner's oldest make way."""
    for owner, response_id, record in records:
        if record:
            now = time.time()
            row = {"id": response_id, "owner": owner, "created": now, "expires": now + seconds}
            adding = insert(connection, responses).on_conflict_do_nothing()
            connection.execute(adding, row | {"size": len(record), "record": record})
    for owner in sorted({owner for owner, _, _ in records}):
        _make_room(connection, owner, room)


def get(connection: Connection, owner: str, response_id: str) -> bytes | None:
    query = select(responses.c.record).where(owned_by(responses, owner))
    record: bytes | None = connection.scalar(query.where(responses.c.id == response_id))
    return record


def get_background(
    connection: Connection, owner: str, response_id: str, with_input: bool
) -> bytes | None:
    """Return a background response as a record."""
    table = background_responses
    history = table.c.input if with_input else sqlalchemy.literal(b"[]")
    query = select(table.c.response, history).where(owned_by(table, owner))
    row = connection.execute(query.where(table.c.id == response_id)).first()
    return row and b'{"version":1,"response":%b,"input":%b}' % tuple(row)


def delete(connection: Connection, owner: str, response_id: str) -> bool:
    is_wanted = owned_by(responses, owner) & (responses.c.id == response_id)
    return bool(connection.execute(sqlalchemy.delete(responses).where(is_wanted)).rowcount)


def _make_room(connection: Connection, owner: str, room: int) -> None:
    excess = used_bytes(connection, responses, owner) - room
    oldest = select(responses.c.id, responses.c.size).where(owned_by(responses, owner))
    oldest = oldest.order_by(responses.c.created).limit(_OLDEST_AT_ONCE)
    while excess > 0 and (rows := connection.execute(oldest).all()):
        for response_id, size in rows:
            if excess > 0:
                delete(connection, owner, response_id)
                excess -= size
