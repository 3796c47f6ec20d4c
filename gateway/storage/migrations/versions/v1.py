"""Create the tables for usage, quotas, jobs, files, batches and responses."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, LargeBinary, Text

revision, down_revision = "1", None


def upgrade() -> None:
    counts = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens")
    op.create_table(
        "usage", *_keys("day", "owner", "key", "model", "source"), *_required(BigInteger, *counts)
    )
    op.create_table(
        "quota_counts",
        *_keys("name", "source"),
        *_required(BigInteger, "amount"),
        *_required(Double, "expires"),
    )
    op.create_table(
        "jobs",
        *_keys("id"),
        *_required(Text, "kind", "owner", "key"),
        *_required(LargeBinary, "models"),
        *_required(Double, "created", "deadline", "leased_until"),
        Column("file_id", Text),
        Column("lease", Text),
    )
    op.create_index("ix_jobs_owner", "jobs", ["owner"])
    op.create_index("ix_jobs_lease", "jobs", ["lease"])
    op.create_table("discarded", *_keys("id"))

    _create_owned("files", *_required(Text, "name", "purpose"), *_required(Boolean, "is_whole"))
    _create_parts("file_parts", *_required(LargeBinary, "data"))
    _create_owned("batches", *_required(LargeBinary, "state"))
    _create_parts(
        "batch_lines",
        *_required(Boolean, "has_failed"),
        *(Column(name, LargeBinary) for name in ("custom_id", "custom_id_hash", "body", "result")),
    )
    op.create_index("ix_batch_lines_custom_id", "batch_lines", ["id", "custom_id_hash"])
    _create_owned("responses", *_required(LargeBinary, "record"))
    _create_owned(
        "background_responses",
        *_required(LargeBinary, "response", "input"),
        Column("request", LargeBinary),
    )
    _create_parts(
        "response_events",
        *_required(Boolean, "is_last"),
        *_required(LargeBinary, "events"),
        Column("progress", LargeBinary),
    )


def _keys(*names: str) -> list[Column[Any]]:
    return [Column(name, Text, primary_key=True) for name in names]


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _create_owned(name: str, *columns: Column[Any]) -> None:
    op.create_table(
        name,
        *_keys("id"),
        *_required(Text, "owner"),
        *_required(Double, "created", "expires"),
        *_required(BigInteger, "size"),
        *columns,
    )
    op.create_index(f"ix_{name}_expires", name, ["expires"])
    op.create_index(f"ix_{name}_owner", name, ["owner", "created", "expires", "size"])


def _create_parts(name: str, *columns: Column[Any]) -> None:
    op.create_table(name, *_keys("id"), Column("number", BigInteger, primary_key=True), *columns)
