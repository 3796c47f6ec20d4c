"""People's sessions, keys and groups as rows. Only the hash of a secret is stored.

Every write numbers the people whom it changes, so that gateways can ask for what is new.
"""

import secrets
import time
from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import json
from sqlalchemy import Connection, delete, func, select, text, update

from corral.errors import Conflict, InvalidRequest, NotFound, Unauthorized, quote
from corral.gateway.accounts.keys import digest
from corral.gateway.storage.owned import new_id
from corral.gateway.storage.tables import credentials, insert, people

Kind = Literal["key", "session"]

KEY_PREFIX = "sk-corral-"
_MAX_SESSIONS = 50
_CHANGE_LOCK = int.from_bytes(b"people")


class Credential(NamedTuple):
    """A session or a key, which proves a person."""

    id: str
    sha256: str
    kind: Kind
    person: str
    name: str
    created: float
    expires: float | None
    parent: str | None = None
    """The key that it was made with, if any. It is revoked with that one."""

    @classmethod
    def new(
        cls, kind: Kind, person: str, name: str, expires: float | None
    ) -> tuple["Credential", str]:
        """Return a credential and its secret."""
        secret = (KEY_PREFIX if kind == "key" else "") + secrets.token_urlsafe(32)
        made = cls(new_id(f"{kind}-"), digest(secret), kind, person, name, time.time(), expires)
        return made, secret

    @property
    def is_expired(self) -> bool:
        return self.expires is not None and self.expires <= time.time()


class Groups(NamedTuple):
    """A person's groups, and when their provider or proxy said so."""

    names: tuple[str, ...] = ()
    time: float = 0


class Changes(NamedTuple):
    """All that is stored of the people who have changed."""

    number: int
    """That of the newest change."""
    groups: dict[str, Groups]
    credentials: list[Credential]


def read_changes(connection: Connection, after: int) -> Changes:
    # First, so that a write which commits between the queries is read again the next time.
    number = _newest_change(connection)
    if number == after:
        return Changes(number, {}, [])
    has_changed = people.c.change > after
    groups = {
        row.address: Groups(tuple(json.decode(row.groups)), row.groups_time)
        for row in connection.execute(select(people).where(has_changed))
    }
    theirs = select(credentials).join(people, people.c.address == credentials.c.person)
    rows = connection.execute(theirs.where(has_changed)).mappings()
    return Changes(number, groups, [Credential(**row) for row in rows if row["person"] in groups])


def save_groups(connection: Connection, groups: Mapping[str, Groups]) -> None:
    """Store groups, unless a later word on them is there."""
    _note_change(connection, *groups)
    for address, (names, said_at) in groups.items():
        is_older = (people.c.address == address) & (people.c.groups_time <= said_at)
        values = {"groups": json.encode(names), "groups_time": said_at}
        connection.execute(update(people).where(is_older), values)


def add_session(connection: Connection, session: Credential, groups: Groups) -> None:
    """Store a sign-in. It ends the person's oldest session if they have very many."""
    save_groups(connection, {session.person: groups})
    theirs = (credentials.c.person == session.person) & (credentials.c.kind == "session")
    live = select(credentials.c.id).where(theirs, credentials.c.expires > time.time())
    newest = live.order_by(credentials.c.id.desc()).limit(_MAX_SESSIONS - 1)
    connection.execute(delete(credentials).where(theirs, credentials.c.id.not_in(newest)))
    connection.execute(insert(connection, credentials), session._asdict())


def add_key(connection: Connection, key: Credential, max_keys: int) -> None:
    _note_change(connection, key.person)
    theirs = list_keys(connection, key.person)
    if key.parent and all(each.id != key.parent for each in theirs):
        raise Unauthorized("The API key is not valid.")
    if any(each.name == key.name for each in theirs):
        raise Conflict(f"You have a key named {key.name}. Choose another name.", param="name")
    if len(theirs) >= max_keys:
        raise InvalidRequest(
            f"You have {len(theirs)} keys; the limit is {max_keys} (--max-keys). Revoke one."
        )
    connection.execute(insert(connection, credentials), key._asdict())


def list_keys(connection: Connection, person: str | None) -> list[Credential]:
    """Return a person's keys, or with None everyone's, the oldest first."""
    query = select(credentials).where(credentials.c.kind == "key").order_by(credentials.c.id)
    if person is not None:
        query = query.where(credentials.c.person == person)
    return [Credential(**row) for row in connection.execute(query).mappings()]


def revoke_key(connection: Connection, key_id: str, person: str | None) -> None:
    """Delete a key of this person, or with None of anyone, and the keys that were made with it."""
    is_it = (credentials.c.id == key_id) & (credentials.c.kind == "key")
    holder = connection.scalar(select(credentials.c.person).where(is_it))
    if holder is None or person not in (None, holder):
        raise NotFound(f"There is no key {quote(key_id)}.")
    _note_change(connection, holder)
    ids = [key_id]
    while ids:
        connection.execute(delete(credentials).where(credentials.c.id.in_(ids)))
        made_with = select(credentials.c.id).where(credentials.c.parent.in_(ids))
        ids = list(connection.scalars(made_with))


def end_session(connection: Connection, session: Credential) -> None:
    _note_change(connection, session.person)
    connection.execute(delete(credentials).where(credentials.c.id == session.id))


def revoke_all(connection: Connection, address: str) -> None:
    """Delete a person's sessions and keys, and forget their groups."""
    save_groups(connection, {address: Groups((), time.time())})
    connection.execute(delete(credentials).where(credentials.c.person == address))


def _note_change(connection: Connection, *addresses: str) -> None:
    """Give people the next number. The lock makes the numbers' order that of the commits."""
    if connection.dialect.name == "postgresql":  # SQLite's write lock is held already.
        connection.execute(text(f"SELECT pg_advisory_xact_lock({_CHANGE_LOCK})"))
    change = {"change": _newest_change(connection) + 1}
    statement = insert(connection, people)
    connection.execute(
        statement.on_conflict_do_update(index_elements=people.primary_key, set_=change),
        [{"address": each, "groups": b"[]", "groups_time": 0, **change} for each in addresses],
    )


def _newest_change(connection: Connection) -> int:
    return connection.scalar(select(func.max(people.c.change))) or 0
