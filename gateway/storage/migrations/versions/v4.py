"""Add people with their sessions and keys, receipts, and the person, team and cost of usage."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, LargeBinary, Text

revision, down_revision = "4", "3"


def upgrade() -> None:
    op.create_table(
        "people",
        Column("address", Text, primary_key=True),
        Column("groups", LargeBinary, nullable=False),
        Column("groups_time", Double, nullable=False),
        Column("change", BigInteger, nullable=False),
    )
    op.create_index("ix_people_change", "people", ["change"])
    op.create_table(
        "credentials",
        Column("id", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("sha256", "kind", "person", "name")),
        Column("created", Double, nullable=False),
        Column("expires", Double),
        Column("parent", Text),
    )
    op.create_index("ix_credentials_person", "credentials", ["person"])
    op.create_table(
        "receipts",
        Column("id", Text, primary_key=True),
        Column("amounts", LargeBinary, nullable=False),
        Column("created", Double, nullable=False),
    )
    _rebuild_usage()


def _rebuild_usage() -> None:
    """The team joins the primary key, which SQLite cannot change in place."""
    keys = ("day", "owner", "key", "team", "model", "source")
    counts = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens")
    op.create_table(
        "usage_4",
        *(Column(name, Text, primary_key=True) for name in keys),
        Column("person", Text, nullable=False),
        *(Column(name, BigInteger, nullable=False) for name in (*counts, "cost")),
    )
    op.execute(
        f"""INSERT INTO usage_4 SELECT day, owner, "key", '', model, source, '', """
        f"{', '.join(counts)}, 0 FROM usage"
    )
    op.drop_table("usage")
    op.rename_table("usage_4", "usage")
