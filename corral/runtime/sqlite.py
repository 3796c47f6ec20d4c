"""A SQLite file: private, the same for as long as it is in use, and never too large for its disk.

A commit goes to SQLite's log first. If the file then has no room for it, the log can never be
emptied, and even a deletion fails for good. So a transaction that would not fit is rolled back.
"""

import contextlib
import errno
import math
import resource
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, event
from sqlalchemy.exc import OperationalError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

T = TypeVar("T")

# With this much room any transaction fits, and none is measured.
_AMPLE_BYTES = 2**29
# Large writes leave room for small ones, such as usage, and those leave room for deletions.
_SMALL_WRITE_BYTES = 2**17
_LEFT_BY_LARGE, _LEFT_BY_SMALL = 2**22, 2**21
_KEPT_LOG_BYTES = 2**23


class SqliteFile:
    """The file of one database."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._identity: tuple[int, int] | None = None

    def create_engine(self, lock_seconds: float) -> AsyncEngine:
        engine = create_async_engine(
            URL.create("sqlite+aiosqlite", database=str(self.path)),
            connect_args={"isolation_level": None, "timeout": lock_seconds},
            hide_parameters=True,
            max_overflow=0,
        )
        event.listen(engine.sync_engine, "do_connect", self._create_privately)
        event.listen(engine.sync_engine, "connect", self._configure)
        event.listen(engine.sync_engine, "begin", self._begin)
        return engine

    def run(self, query: Callable[[Connection], T], connection: Connection, *, writes: bool) -> T:
        """Run a transaction's query, and raise `OSError` if it must not be committed."""
        if writes and self._room() < _AMPLE_BYTES:
            before = _size(connection)
            result = query(connection)
            self._check_room(before, _size(connection))
        else:
            result = query(connection)
        self._check_identity()
        return result

    async def wipe_log(self, engine: AsyncEngine) -> bool:
        """Move the log into the file and empty it. Return False if a reader still needs it."""
        async with engine.connect() as connection:
            # SQLAlchemy's own connection would begin a transaction, in which this cannot run.
            driver: Any = (await connection.get_raw_connection()).driver_connection
            rows = await driver.execute_fetchall("PRAGMA wal_checkpoint(TRUNCATE)")
        is_busy = rows[0][0]
        return not is_busy

    def _create_privately(self, *_: Any) -> None:
        if self._identity is None:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Closing a file drops this process's locks on it, so one that exists is not opened.
            if not self.path.exists():
                self.path.touch(mode=0o600)
        self._check_identity()

    def _configure(self, connection: Any, _: Any) -> None:
        if not self.path.stat().st_size:
            # It gives the room of deleted rows back to the disk. Only a new file takes it.
            connection.execute("PRAGMA auto_vacuum = FULL")
        connection.execute("PRAGMA journal_mode = WAL")  # Readers pass the writer.
        connection.execute(f"PRAGMA journal_size_limit = {_KEPT_LOG_BYTES}")
        connection.execute("PRAGMA secure_delete = ON")  # Freed pages are filled with zeros.

    def _begin(self, connection: Connection) -> None:
        if not connection.get_execution_options()["writes"]:
            connection.exec_driver_sql("BEGIN")
            return
        if self._room() < _AMPLE_BYTES:
            # The log then starts over in the room that it has, and need not grow.
            with contextlib.suppress(OperationalError):
                connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").close()
        # A transaction that reads first could not wait for the write lock later.
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def _check_identity(self) -> None:
        """Refuse a file that has been deleted or replaced. SQLite would write on to the old one."""
        try:
            status = self.path.stat()
            identity = status.st_dev, status.st_ino
        except FileNotFoundError:
            identity = None
        self._identity = self._identity or identity
        if identity is None or identity != self._identity:
            raise OSError(
                f"{self.path} has been deleted or replaced. Put it back, or restart the gateway."
            )

    def _check_room(self, before: int, after: int) -> None:
        growth = after - before
        if growth <= 0:
            return
        to_leave = _LEFT_BY_LARGE if growth > _SMALL_WRITE_BYTES else _LEFT_BY_SMALL
        # The new pages go into the log, and from there into the file.
        needed = growth + max(after - self.path.stat().st_size, 0)
        if needed + to_leave > self._room():
            raise OSError(errno.ENOSPC, f"The disk of {self.path} is full")

    def _room(self) -> float:
        """Return by how many bytes the file may grow."""
        self._check_identity()
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        allowed = math.inf if limit == resource.RLIM_INFINITY else limit - self.path.stat().st_size
        return min(shutil.disk_usage(self.path).free, allowed)


def _size(connection: Connection) -> int:
    """Return the bytes of the database as this transaction sees it."""
    query = "SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()"
    return int(connection.exec_driver_sql(query).scalar_one())
