"""Queries for the things that belong to a key: finding, listing and making room for them."""

import secrets
import time
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, Row, Table, and_, func, select

from corral.errors import StorageFull
from corral.gateway.storage.tables import background_responses, batches, files


@dataclass(frozen=True)
class ListPage:
    """Which part of a list is wanted."""

    limit: int
    after: str | None = None
    order: Literal["asc", "desc"] = "desc"


def owned_by(table: Table, owner: str) -> ColumnElement[bool]:
    """Return the condition for an owner's rows that have not expired."""
    return and_(table.c.owner == owner, table.c.expires > time.time())


def new_id(prefix: str) -> str:
    """Return an id that sorts after earlier ones, so a list can go on after one that is deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(8)}"


def list_page(
    connection: Connection, table: Table, condition: ColumnElement[bool], page: ListPage
) -> tuple[list[Row[Any]], bool]:
    """Return a page of rows whose ids come from `new_id`, and whether more follow."""
    ids, is_ascending = table.c.id, page.order == "asc"
    query = select(table).where(condition).order_by(ids if is_ascending else ids.desc())
    if page.after:
        query = query.where(ids > page.after if is_ascending else ids < page.after)
    rows = list(connection.execute(query.limit(page.limit + 1)))
    return rows[: page.limit], len(rows) > page.limit


def used_bytes(connection: Connection, table: Table, owner: str) -> int:
    total = connection.scalar(select(func.sum(table.c.size)).where(owned_by(table, owner)))
    return int(total or 0)


def check_room(connection: Connection, owner: str, size: int, limit: int) -> None:
    """Refuse `size` more bytes if the owner's files and jobs would then pass the limit."""
    tables = (files, batches, background_responses)
    used = sum(used_bytes(connection, table, owner) for table in tables)
    if used + size > limit:
        raise StorageFull(
            f"This key stores {used} bytes, and {size} more would pass the limit of {limit} "
            "(--max-storage-bytes). Delete files or background responses."
        )
