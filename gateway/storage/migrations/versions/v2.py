"""Create the table of the arena's battles."""

from alembic import op
from sqlalchemy import Boolean, Column, Double, Text

revision, down_revision = "2", "1"


def upgrade() -> None:
    op.create_table(
        "battles",
        Column("id", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("owner", "model_a", "model_b")),
        *(Column(name, Boolean, nullable=False) for name in ("answered_a", "answered_b")),
        Column("created", Double, nullable=False),
        Column("expires", Double),
        Column("winner", Text),
    )
    op.create_index("ix_battles_expires", "battles", ["expires"])
