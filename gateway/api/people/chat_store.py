"""Queries for people's chats and their attachments."""

import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Table, delete, func, select

from corral.errors import Conflict, NotFound, StorageFull, quote
from corral.gateway.storage.tables import chat_attachments, chats, insert
from corral.settings import StorageSettings

# SQLite keeps a row's first page among other rows, and leaves stray copies when it moves them. It
# wipes the further pages reliably. So a page of zeros stands before all that a person wrote.
_PADDING = bytes(4096)


@dataclass(frozen=True)
class StoredChat:
    """A chat's JSON, and what a list or a search needs of it."""

    title: str
    updated: float
    deleted: float | None
    words: str
    document: bytes


def list_chats(
    connection: Connection, owner: str, words: Sequence[str]
) -> Sequence[Row[*tuple[Any, ...]]]:
    """Return the chats that have all these words, newest first and without their text."""
    query = select(chats.c.id, chats.c.revision, chats.c.title, chats.c.updated, chats.c.deleted)
    query = query.where(chats.c.owner == owner)
    for word in words:
        query = query.where(chats.c.words.contains(word, autoescape=True))
    return connection.execute(query.order_by(chats.c.updated.desc(), chats.c.id)).all()


def get_chat(connection: Connection, owner: str, chat_id: str) -> Row[int, bytes]:
    query = select(chats.c.revision, chats.c.document).where(_is_chat(owner, chat_id))
    row = connection.execute(query).first()
    if not row:
        raise _no_chat(chat_id)
    return row


def put_chat(
    connection: Connection,
    owner: str,
    chat_id: str,
    chat: StoredChat,
    revision: int | None,
    storage: StorageSettings,
) -> int:
    """Store a chat in place of `revision`, or of any if that is None. Return its new revision."""
    _lock(connection, owner)
    query = select(chats.c.revision, chats.c.size).where(_is_chat(owner, chat_id))
    stored_revision, stored_size = connection.execute(query).first() or (0, 0)
    if revision not in (None, stored_revision):
        state = f"is at revision {stored_revision}" if stored_revision else "is not stored"
        raise Conflict(
            f"revision is {revision}, but the chat {state}. Read it again, or store yours under "
            "another id.",
            param="revision",
        )
    if not stored_revision:
        _check_count(connection, owner, storage.max_chats)
    size = len(_PADDING) + len(chat.document)
    _check_room(connection, owner, size - stored_size, storage.max_chat_bytes)
    values = asdict(chat) | {"revision": stored_revision + 1, "size": size}
    _upsert(connection, chats, {"owner": owner, "id": chat_id}, values)
    return int(stored_revision + 1)


def delete_chat(connection: Connection, owner: str, chat_id: str) -> None:
    _lock(connection, owner)
    if not connection.execute(delete(chats).where(_is_chat(owner, chat_id))).rowcount:
        raise _no_chat(chat_id)
    connection.execute(delete(chat_attachments).where(_is_attached_to(owner, chat_id)))


def delete_all_chats(connection: Connection, owner: str) -> None:
    _lock(connection, owner)
    for table in (chats, chat_attachments):
        connection.execute(delete(table).where(table.c.owner == owner))


def list_attachments(connection: Connection, owner: str, chat_id: str) -> Sequence[str]:
    _check_exists(connection, owner, chat_id)
    query = select(chat_attachments.c.id).where(_is_attached_to(owner, chat_id))
    return connection.scalars(query.order_by(chat_attachments.c.id)).all()


def get_attachment(connection: Connection, owner: str, chat_id: str, attachment_id: str) -> bytes:
    query = select(chat_attachments.c.document).where(_is_attached_to(owner, chat_id))
    document: bytes | None = connection.scalar(query.where(chat_attachments.c.id == attachment_id))
    if document is None:
        raise NotFound(f"The chat {quote(chat_id)} has no attachment {quote(attachment_id)}.")
    return document


def put_attachment(
    connection: Connection,
    owner: str,
    chat_id: str,
    attachment_id: str,
    document: bytes,
    storage: StorageSettings,
) -> None:
    _lock(connection, owner)
    _check_exists(connection, owner, chat_id)
    query = select(chat_attachments.c.size).where(_is_attached_to(owner, chat_id))
    stored_size = connection.scalar(query.where(chat_attachments.c.id == attachment_id)) or 0
    size = len(_PADDING) + len(document)
    _check_room(connection, owner, size - stored_size, storage.max_chat_bytes)
    key = {"owner": owner, "chat_id": chat_id, "id": attachment_id}
    _upsert(connection, chat_attachments, key, {"size": size, "document": document})


def _is_chat(owner: str, chat_id: str) -> ColumnElement[bool]:
    return (chats.c.owner == owner) & (chats.c.id == chat_id)


def _is_attached_to(owner: str, chat_id: str) -> ColumnElement[bool]:
    return (chat_attachments.c.owner == owner) & (chat_attachments.c.chat_id == chat_id)


def _lock(connection: Connection, owner: str) -> None:
    """Keep other gateways from writing this person's chats until the transaction ends."""
    if connection.dialect.name == "postgresql":  # SQLite's write lock is held already.
        connection.execute(select(func.pg_advisory_xact_lock(zlib.crc32(owner.encode()) >> 1)))


def _upsert(
    connection: Connection, table: Table, key: dict[str, str], values: dict[str, Any]
) -> None:
    adding = insert(connection, table).values(key | values | {"padding": _PADDING})
    newer = {name: adding.excluded[name] for name in values}
    connection.execute(adding.on_conflict_do_update(index_elements=list(key), set_=newer))


def _no_chat(chat_id: str) -> NotFound:
    return NotFound(f"You have no chat {quote(chat_id)}.")


def _check_exists(connection: Connection, owner: str, chat_id: str) -> None:
    if not connection.scalar(select(chats.c.revision).where(_is_chat(owner, chat_id))):
        raise _no_chat(chat_id)


def _check_count(connection: Connection, owner: str, limit: int) -> None:
    count = connection.execute(select(func.count()).where(chats.c.owner == owner)).scalar_one()
    if count >= limit:
        raise StorageFull(
            f"You have {count} chats, and the limit is {limit} (--max-chats). Delete some for good."
        )


def _check_room(connection: Connection, owner: str, growth: int, limit: int) -> None:
    if growth <= 0:
        return
    used = 0
    for table in (chats, chat_attachments):
        used += connection.scalar(select(func.sum(table.c.size)).where(table.c.owner == owner)) or 0
    if used + growth > limit:
        raise StorageFull(
            f"Your chats take {used} bytes, and {growth} more would pass the limit of {limit} "
            "(--max-chat-bytes). Delete some for good."
        )
