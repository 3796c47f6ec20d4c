"""The connection to the SQL database: SQLite or PostgreSQL, behind the same calls."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import platformdirs
from sqlalchemy import URL, Connection, event
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from corral.errors import InvalidRequest, SetupError, StoreUnavailable, first_line
from corral.settings import NO_DATABASE

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
Query = Callable[Concatenate[Connection, P], T]
"""A function that runs its statements in one transaction."""

_TIMEOUT_SECONDS = 10
_MIGRATION_SECONDS = 3600


class Database:
    """Runs queries, each in a transaction of its own. It connects on first use.

    A query that the database fails, or does not finish in time, raises `StoreUnavailable`. A write
    may have been committed even so.
    """

    def __init__(
        self, url: str | None, is_current: Query[[], bool], migrate: Query[[], None]
    ) -> None:
        self._engine = None if (url or "").lower() == NO_DATABASE else _create_engine(url)
        self._is_current, self._migrate = is_current, migrate
        self._is_open = False
        self._opening: asyncio.Task[None] | None = None
        # SQLite has one writer anyway, and on PostgreSQL this rules out deadlocks with ourselves.
        self._writing = asyncio.Lock()
        self._transactions: set[asyncio.Task[Any]] = set()
        self._failing: set[str] = set()

    @property
    def exists(self) -> bool:
        return self._engine is not None

    @property
    def label(self) -> str:
        """Where it is, without a password."""
        return (self._engine and self._engine.url.database) or "PostgreSQL"

    @property
    def is_up(self) -> bool:
        """Whether the last read and the last write succeeded."""
        return self._is_open and not self._failing

    async def open(self) -> None:
        """Bring the schema up to date. Raise `SetupError` if it is newer than this Corral."""
        if not self._opening or self._opening.done():
            self._opening = self._start(self._open())
        await _finished(self._opening)

    async def read(self, query: Query[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run("read", lambda connection: query(connection, *args, **kwargs))

    async def write(self, query: Query[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run("write", lambda connection: query(connection, *args, **kwargs))

    async def aclose(self) -> None:
        if self._engine:
            closing = [*self._transactions]
            if closing:
                await asyncio.wait(closing, timeout=2)
            await asyncio.wait([self._start(self._engine.dispose())], timeout=2)

    async def _open(self) -> None:
        try:
            if not await self._transact("read", self._is_current):
                await self._transact("write", self._migrate, _MIGRATION_SECONDS)
        except SetupError:
            self._is_open = False
            raise
        self._is_open = True

    async def _run(self, kind: str, query: Query[[], T]) -> T:
        if not self._engine:
            raise InvalidRequest(
                "This gateway keeps no database: --database is none, or it is one of several on "
                "Ray and the cluster file names no database."
            )
        if not self._is_open:
            try:
                await self.open()
            except SetupError as error:
                raise StoreUnavailable(str(error)) from error
        return await _finished(self._start(self._transact(kind, query)))

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run work in a task that no caller can cancel, which could leave a lock held."""
        self._transactions.add(task := asyncio.create_task(work))
        task.add_done_callback(self._transactions.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def _transact(self, kind: str, query: Query[[], T], seconds: int = _TIMEOUT_SECONDS) -> T:
        assert self._engine
        turn = self._writing if kind == "write" else asyncio.Lock()
        try:
            async with asyncio.timeout(seconds), turn, self._engine.connect() as connection:
                await connection.execution_options(writes=kind == "write")
                async with connection.begin():
                    result = await connection.run_sync(query)
        except (SQLAlchemyError, OSError) as error:
            if not self._failing:
                cause = first_line(getattr(error, "orig", None) or error)
                log.error("The database failed to %s: %s", kind, cause)
            self._failing.add(kind)
            raise StoreUnavailable(
                f"The database failed to {kind}. The gateway's log has the cause."
            ) from error
        if self._failing == {kind}:
            log.info("The database works again")
        self._failing.discard(kind)
        return result


async def _finished(task: asyncio.Task[T]) -> T:
    """Return a task's result. Do not wait for it to give up on a server that hangs."""
    if not (await asyncio.wait([task], timeout=_TIMEOUT_SECONDS))[0]:
        raise StoreUnavailable(f"The database did not answer in {_TIMEOUT_SECONDS} seconds.")
    return task.result()


def _create_engine(url: str | None) -> AsyncEngine:
    if not url:
        return _sqlite_engine(platformdirs.user_data_path("corral") / "corral.db")
    scheme, _, rest = url.partition("://")
    match scheme.partition("+")[0]:
        case "postgres" | "postgresql":
            return _postgres_engine(f"postgresql://{rest}")
        case "sqlite" if rest.startswith("/") and rest not in ("/", "/:memory:"):
            return _sqlite_engine(Path(rest[1:]).expanduser().absolute())
    # The message leaves out the URL, which may hold a password.
    raise SetupError(
        "--database is not postgresql://USER:PASSWORD@HOST/NAME, sqlite:///FILE or none."
    )


def _sqlite_engine(path: Path) -> AsyncEngine:
    engine = create_async_engine(
        URL.create("sqlite+aiosqlite", database=str(path)),
        connect_args={"isolation_level": None, "timeout": _TIMEOUT_SECONDS / 2},
        hide_parameters=True,
        max_overflow=0,
    )

    @event.listens_for(engine.sync_engine, "do_connect")
    def create_privately(*_: Any) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Closing a file drops this process's locks on it, so one that exists is not opened here.
        if not path.exists():
            path.touch(mode=0o600)

    @event.listens_for(engine.sync_engine, "connect")
    def let_readers_pass_the_writer(connection: Any, _: Any) -> None:
        connection.execute("PRAGMA journal_mode = WAL")

    @event.listens_for(engine.sync_engine, "begin")
    def begin(connection: Connection) -> None:
        # A transaction that reads first could not wait for the write lock later.
        writes = connection.get_execution_options()["writes"]
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine


def _postgres_engine(url: str) -> AsyncEngine:
    try:
        import asyncpg
    except ImportError as error:
        raise SetupError.missing_extra("A PostgreSQL database", "postgres") from error

    async def connect() -> Any:
        # A gateway that freezes in a transaction must not keep its jobs' rows locked.
        settings = {"idle_in_transaction_session_timeout": f"{_TIMEOUT_SECONDS}s"}
        try:
            return await asyncpg.connect(url, server_settings=settings)
        except (asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            raise ConnectionError(first_line(error)) from error
        except (
            ValueError,
            OverflowError,
        ) as error:  # Its message may quote a part of the password.
            raise SetupError(
                "--database is not a valid URL. Check its port, and percent-encode its password."
            ) from error

    return create_async_engine(
        "postgresql+asyncpg://",
        async_creator=connect,
        hide_parameters=True,
        max_overflow=0,
        pool_pre_ping=True,
    )
