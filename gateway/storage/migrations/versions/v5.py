"""Create the tables of people's chats and their attachments."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, LargeBinary, Text

revision, down_revision = "5", "4"


def upgrade() -> None:
    op.create_table(
        "chats",
        Column("owner", Text, primary_key=True),
        Column("id", Text, primary_key=True),
        Column("revision", BigInteger, nullable=False),
        Column("size", BigInteger, nullable=False),
        Column("updated", Double, nullable=False),
        Column("deleted", Double),
        Column("padding", LargeBinary, nullable=False),
        Column("title", Text, nullable=False),
        Column("words", Text, nullable=False),
        Column("document", LargeBinary, nullable=False),
    )
    op.create_table(
        "chat_attachments",
        Column("owner", Text, primary_key=True),
        Column("chat_id", Text, primary_key=True),
        Column("id", Text, primary_key=True),
        Column("size", BigInteger, nullable=False),
        Column("padding", LargeBinary, nullable=False),
        Column("document", LargeBinary, nullable=False),
    )
