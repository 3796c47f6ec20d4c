"""Keep the revisions in a battle, and count quotas by their window and not by their amount."""

from alembic import op
from sqlalchemy import Column, Text, text

from corral.gateway.storage.tables import upgraded_name

revision, down_revision = "3", "2"


def upgrade() -> None:
    for name in ("fingerprint_a", "fingerprint_b"):
        op.add_column("battles", Column(name, Text))
    connection = op.get_bind()
    # One source may have counted under two amounts, and now has one name for both.
    rename = text("UPDATE quota_counts SET name = :new, source = source || name WHERE name = :old")
    for old in connection.scalars(text("SELECT DISTINCT name FROM quota_counts")).all():
        connection.execute(rename, {"old": old, "new": upgraded_name(old)})
