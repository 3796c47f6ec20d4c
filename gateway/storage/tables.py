"""The tables as they are today. A change here needs a migration.

Times are seconds since 1970. An owner is the hash of a key's first secret, `person:ADDRESS`, or
`anyone`. Money is in billionths.
"""

from typing import Any

import limits
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Dialect,
    Double,
    Index,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)
from sqlalchemy.dialects import postgresql, sqlite

metadata = MetaData()


class Name(TypeDecorator[str]):
    """Text that may come from a client. PostgreSQL refuses a NUL even in a comparison."""

    impl, cache_ok = Text, True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\0", "\N{REPLACEMENT CHARACTER}")


def insert(connection: Connection, table: Table) -> Any:
    """Return an INSERT that takes an ON CONFLICT clause."""
    return (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)


def _owned(name: str, *columns: Column[Any]) -> Table:
    """Return a table of things that belong to a key, take room, and expire."""
    return Table(
        name,
        metadata,
        Column("id", Name, primary_key=True),
        Column("owner", Name, nullable=False),
        Column("created", Double, nullable=False),
        Column("expires", Double, nullable=False, index=True),
        Column("size", BigInteger, nullable=False),
        *columns,
        Index(f"ix_{name}_owner", "owner", "created", "expires", "size"),
    )


def _parts(name: str, *columns: Column[Any] | Index) -> Table:
    """Return a table of the numbered parts of a thing in another table."""
    return Table(
        name,
        metadata,
        Column("id", Name, primary_key=True),
        Column("number", BigInteger, primary_key=True),
        *columns,
    )


# Each gateway process is a source, and writes only its own rows of these two.
usage = Table(
    "usage",
    metadata,
    Column("day", Name, primary_key=True),
    Column("owner", Name, primary_key=True),
    Column("key", Name, primary_key=True),
    Column("team", Name, primary_key=True),
    Column("model", Name, primary_key=True),
    Column("source", Name, primary_key=True),
    Column("person", Name, nullable=False),
    Column("requests", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("cost", BigInteger, nullable=False),
)
quota_counts = Table(
    "quota_counts",
    metadata,
    Column("name", Name, primary_key=True),
    Column("source", Name, primary_key=True),
    Column("amount", BigInteger, nullable=False),
    Column("expires", Double, nullable=False),
)

# What jobs have spent of quotas, until Redis is sure to have it.
receipts = Table(
    "receipts",
    metadata,
    Column("id", Name, primary_key=True),
    Column("amounts", LargeBinary, nullable=False),
    Column("created", Double, nullable=False),
)

# `change` numbers the last write to a person's row or credentials.
people = Table(
    "people",
    metadata,
    Column("address", Name, primary_key=True),
    Column("groups", LargeBinary, nullable=False),
    Column("groups_time", Double, nullable=False),
    Column("change", BigInteger, nullable=False, index=True),
)
# People's sessions and keys.
credentials = Table(
    "credentials",
    metadata,
    Column("id", Name, primary_key=True),
    Column("sha256", Name, nullable=False),
    Column("kind", Name, nullable=False),
    Column("person", Name, nullable=False, index=True),
    Column("name", Name, nullable=False),
    Column("created", Double, nullable=False),
    Column("expires", Double),
    Column("parent", Name),
)

# Unfinished batches and background responses, under the same ids.
jobs = Table(
    "jobs",
    metadata,
    Column("id", Name, primary_key=True),
    Column("kind", Name, nullable=False),
    Column("owner", Name, nullable=False, index=True),
    Column("key", Name, nullable=False),
    Column("models", LargeBinary, nullable=False),
    Column("file_id", Name),
    Column("created", Double, nullable=False),
    Column("deadline", Double, nullable=False),
    Column("lease", Name, index=True),
    Column("leased_until", Double, nullable=False),
)

files = _owned(
    "files",
    Column("name", Name, nullable=False),
    Column("purpose", Name, nullable=False),
    Column("is_whole", Boolean, nullable=False),
)
file_parts = _parts("file_parts", Column("data", LargeBinary, nullable=False))

batches = _owned("batches", Column("state", LargeBinary, nullable=False))
batch_lines = _parts(
    "batch_lines",
    Column("custom_id", LargeBinary),
    Column("custom_id_hash", LargeBinary),
    Column("body", LargeBinary),
    Column("result", LargeBinary),
    Column("has_failed", Boolean, nullable=False),
    Index("ix_batch_lines_custom_id", "id", "custom_id_hash"),
)

responses = _owned("responses", Column("record", LargeBinary, nullable=False))

background_responses = _owned(
    "background_responses",
    Column("response", LargeBinary, nullable=False),
    Column("input", LargeBinary, nullable=False),
    Column("request", LargeBinary),
)
# A row has the events from its number on.
response_events = _parts(
    "response_events",
    Column("events", LargeBinary, nullable=False),
    Column("progress", LargeBinary),
    Column("is_last", Boolean, nullable=False),
)

# A vote sets `winner`, and clears `expires`.
battles = Table(
    "battles",
    metadata,
    Column("id", Name, primary_key=True),
    Column("owner", Name, nullable=False),
    Column("model_a", Name, nullable=False),
    Column("model_b", Name, nullable=False),
    Column("answered_a", Boolean, nullable=False),
    Column("answered_b", Boolean, nullable=False),
    Column("created", Double, nullable=False),
    Column("expires", Double, index=True),
    Column("winner", Name),
    Column("fingerprint_a", Name),
    Column("fingerprint_b", Name),
)

# A chat's times are the browser's, in milliseconds. `deleted` is when it was put in the trash.
# The large columns come last, so that SQLite need not read through them for a list.
chats = Table(
    "chats",
    metadata,
    Column("owner", Name, primary_key=True),
    Column("id", Name, primary_key=True),
    Column("revision", BigInteger, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("updated", Double, nullable=False),
    Column("deleted", Double),
    Column("padding", LargeBinary, nullable=False),
    Column("title", Name, nullable=False),
    Column("words", Name, nullable=False),
    Column("document", LargeBinary, nullable=False),
)
chat_attachments = Table(
    "chat_attachments",
    metadata,
    Column("owner", Name, primary_key=True),
    Column("chat_id", Name, primary_key=True),
    Column("id", Name, primary_key=True),
    Column("size", BigInteger, nullable=False),
    Column("padding", LargeBinary, nullable=False),
    Column("document", LargeBinary, nullable=False),
)

# Things whose parts are still to be removed.
discarded = Table("discarded", metadata, Column("id", Name, primary_key=True))


def count_name(owner: str, unit: str, seconds: int) -> str:
    """Return the name of an owner's count. It leaves out the quota's amount, which may change."""
    return f"{owner}/{unit}/{seconds}"


def upgraded_name(old: str) -> str:
    """Return today's name for one of version 1, such as `LIMITER/OWNER/tokens/500/1/day`."""
    _, owner, unit, _, multiple, period = old.split("/")
    return count_name(owner, unit, limits.parse(f"1/{multiple} {period}").get_expiry())
