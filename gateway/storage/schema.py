"""Checks the database's schema, and migrates it."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

from corral import __version__
from corral.errors import SetupError

VERSIONS = ("1", "2", "3", "4", "5")
"""The revisions in `migrations/versions`. With this list, Alembic is imported only to migrate."""

_MIGRATION_LOCK = int.from_bytes(b"corral")


def is_current(connection: Connection) -> bool:
    """Return whether the schema is this Corral's. Raise `SetupError` if it is a later one's."""
    if not inspect(connection).has_table("corral_version"):
        return False
    version = connection.scalar(text("SELECT version_num FROM corral_version"))
    if version and version not in VERSIONS:
        raise SetupError(
            f"The database has the schema {version}, from a newer Corral; Corral {__version__} "
            f"knows up to {VERSIONS[-1]}. Upgrade Corral, or pass another --database."
        )
    return bool(version == VERSIONS[-1])


def migrate(connection: Connection) -> None:
    """Run the missing migrations. Of several processes, one does and the others wait."""
    from alembic import command
    from alembic.config import Config

    if connection.dialect.name == "postgresql":  # SQLite's write lock is held already.
        connection.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
    if not is_current(connection):
        config = Config(attributes={"connection": connection})
        folder = str(Path(__file__).with_name("migrations"))
        config.set_main_option("script_location", folder.replace("%", "%%"))
        command.upgrade(config, "head")
