"""The connection to the SQL database: SQLite or PostgreSQL, behind the same calls."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

import platformdirs
from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncEngine

from corral.errors import (
    CommitUnconfirmed,
    CorralError,
    InvalidRequest,
    SetupError,
    StoreUnavailable,
    first_line,
)
from corral.runtime.fair_semaphore import FairSemaphore
from corral.runtime.postgres import postgres_engine
from corral.runtime.priority import LivePriority
from corral.runtime.sqlite import SqliteFile
from corral.settings import NO_DATABASE

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
Query = Callable[Concatenate[Connection, P], T]
"""A function that runs its statements in one transaction."""
Kind = Literal["read", "write"]

_TIMEOUT_SECONDS = 10
_MIGRATION_SECONDS = 3600
# No key has either name.
_UPKEEP, _ALL_JOBS = "(upkeep)", "(jobs)"


class Queries:
    """Runs one tenant's queries, each in a transaction of its own, in turns with other tenants'.

    A query that the database fails, or does not finish in time, raises `StoreUnavailable`. Then
    it has written nothing and never will, unless the error is a `CommitUnconfirmed`.
    """

    def __init__(self, database: "Database", tenant: str, *, is_job: bool = False) -> None:
        self._database = database
        self.tenant = tenant
        self.is_job = is_job

    async def read(self, query: Query[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._database.run("read", self, lambda each: query(each, *args, **kwargs))

    async def write(self, query: Query[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._database.run("write", self, lambda each: query(each, *args, **kwargs))


class _Lane:
    """The connections for reading, or the one for writing.

    Jobs take turns among themselves first, so together they are one tenant among the live ones.
    """

    def __init__(self, connections: int, priority: LivePriority) -> None:
        self._priority = priority
        self._turns = FairSemaphore(connections)
        self._job_turns = FairSemaphore(max(connections // 2, 1))
        self.answered_at = 0.0
        """When the database last finished a query."""

    @contextlib.asynccontextmanager
    async def turn(self, caller: Queries) -> AsyncIterator[None]:
        if caller.is_job:
            async with self._job_turns.turn(caller.tenant):
                await self._priority.give_way()
                async with self._turns.turn(_ALL_JOBS):
                    yield
        else:
            async with self._turns.turn(caller.tenant):
                yield


@dataclass
class _Transaction:
    """How far a query has got. Its task and its caller decide by this who may still give up."""

    kind: Kind
    seconds: float = _TIMEOUT_SECONDS
    state: Literal["waiting", "running", "abandoned", "committing"] = "waiting"


class Database(Queries):
    """A database, which connects on first use. Its own queries are those of upkeep."""

    def __init__(
        self, url: str | None, is_current: Query[[], bool], migrate: Query[[], None]
    ) -> None:
        super().__init__(self, _UPKEEP)
        self._file: SqliteFile | None = None
        self._engine = None if (url or "").lower() == NO_DATABASE else self._create_engine(url)
        self._is_current, self._migrate = is_current, migrate
        self._is_open = False
        self._opening: asyncio.Task[None] | None = None
        self.priority = LivePriority()
        # SQLite has one writer anyway, and on PostgreSQL this rules out deadlocks with ourselves.
        self._lanes: dict[Kind, _Lane] = {
            "read": _Lane(4, self.priority),
            "write": _Lane(1, self.priority),
        }
        self._transactions: set[asyncio.Task[Any]] = set()
        self._failing: set[str] = set()
        self.is_wipe_due = False
        """Whether SQLite's log still holds something that was deleted for good."""

    @property
    def exists(self) -> bool:
        return self._engine is not None

    @property
    def label(self) -> str:
        """Where it is, without a password."""
        return str(self._file.path) if self._file else "PostgreSQL"

    @property
    def is_up(self) -> bool:
        """Whether the last read and the last write succeeded."""
        return self._is_open and not self._failing

    def for_request(self, owner: str) -> Queries:
        return Queries(self, owner)

    def for_job(self, owner: str = "") -> Queries:
        return Queries(self, owner, is_job=True)

    @contextlib.asynccontextmanager
    async def between_writes(self) -> AsyncIterator[None]:
        """Hold none of the database's locks during the block, in which the process may stop."""
        async with self._lanes["write"].turn(self):
            yield

    async def open(self) -> None:
        """Bring the schema up to date. Raise `SetupError` if it is newer than this Corral."""
        if not self._opening or self._opening.done():
            self._opening = self._start(self._open())
        opening = self._opening
        if not (await asyncio.wait([opening], timeout=_TIMEOUT_SECONDS))[0]:
            raise _no_answer()
        opening.result()

    async def run(self, kind: Kind, caller: Queries, query: Query[[], T]) -> T:
        """Run a query when its turn comes. It waits for as long as the database answers others."""
        await self._check_open()
        transaction = _Transaction(kind)
        lane = self._lanes[kind]
        asked_at = time.monotonic()
        task = self._start(self._transact(transaction, caller, query))
        try:
            while not task.done():
                left = max(asked_at, lane.answered_at) + _TIMEOUT_SECONDS - time.monotonic()
                if left <= 0:
                    await _give_up(transaction, task)
                await asyncio.wait([task], timeout=left)
        finally:
            if transaction.state == "waiting":
                task.cancel()
        return task.result()

    async def wipe_log(self) -> None:
        """Remove the copies of deleted rows from SQLite's log. If that fails, it stays due."""
        await asyncio.wait([self._start(self._wipe_log())], timeout=_TIMEOUT_SECONDS)

    async def aclose(self) -> None:
        if self._engine:
            if self._transactions:
                await asyncio.wait([*self._transactions], timeout=2)
            await asyncio.wait([self._start(self._engine.dispose())], timeout=2)

    async def _open(self) -> None:
        try:
            if not await self._transact(_Transaction("read"), self, self._is_current):
                await self._transact(_Transaction("write", _MIGRATION_SECONDS), self, self._migrate)
        except SetupError:
            self._is_open = False
            raise
        self._is_open = True

    async def _wipe_log(self) -> None:
        if not (self._file and self._engine):
            return
        async with self.between_writes():
            self.is_wipe_due = True
            with contextlib.suppress(sqlite3.Error, SQLAlchemyError, OSError):
                self.is_wipe_due = not await self._file.wipe_log(self._engine)

    async def _check_open(self) -> None:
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

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run work in a task of its own, since cancelling a transaction could leave a lock held."""
        task = asyncio.create_task(work)
        self._transactions.add(task)
        task.add_done_callback(self._transactions.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def _transact(self, transaction: _Transaction, caller: Queries, query: Query[[], T]) -> T:
        kind, lane = transaction.kind, self._lanes[transaction.kind]
        async with lane.turn(caller):
            transaction.state = "running"
            try:
                result = await self._execute(transaction, query)
            except (SQLAlchemyError, OSError) as error:
                raise self._failure(transaction, error) from error
            except CorralError:
                lane.answered_at = time.monotonic()
                raise
            lane.answered_at = time.monotonic()
        if self._failing == {kind}:
            log.info("The database works again")
        self._failing.discard(kind)
        return result

    async def _execute(self, transaction: _Transaction, query: Query[[], T]) -> T:
        assert self._engine
        writes = transaction.kind == "write"
        if self._file:
            query = partial(self._file.run, query, writes=writes)
        async with (
            asyncio.timeout(transaction.seconds) as timeout,
            self._engine.connect() as connection,
        ):
            await connection.execution_options(writes=writes)
            async with connection.begin():
                result = await connection.run_sync(query)
                if transaction.state == "abandoned":
                    raise TimeoutError
                if writes:
                    transaction.state = "committing"
                    timeout.reschedule(asyncio.get_running_loop().time() + transaction.seconds)
        return result

    def _failure(self, transaction: _Transaction, error: Exception) -> StoreUnavailable:
        kind = transaction.kind
        if not self._failing:
            cause = first_line(getattr(error, "orig", None) or error)
            log.error("The database failed to %s: %s", kind, cause)
        self._failing.add(kind)
        failure = CommitUnconfirmed if transaction.state == "committing" else StoreUnavailable
        return failure(f"The database failed to {kind}. The gateway's log has the cause.")

    def _create_engine(self, url: str | None) -> AsyncEngine:
        url = url or f"sqlite:///{platformdirs.user_data_path('corral') / 'corral.db'}"
        scheme, _, rest = url.partition("://")
        match scheme.partition("+")[0]:
            case "postgres" | "postgresql":
                return postgres_engine(f"postgresql://{rest}", _TIMEOUT_SECONDS)
            case "sqlite" if rest.startswith("/") and rest not in ("/", "/:memory:"):
                self._file = SqliteFile(Path(rest[1:]).expanduser().absolute())
                return self._file.create_engine(lock_seconds=_TIMEOUT_SECONDS / 2)
        # The message leaves out the URL, which may hold a password.
        raise SetupError(
            "--database is not postgresql://USER:PASSWORD@HOST/NAME, sqlite:///FILE or none."
        )


async def _give_up(transaction: _Transaction, task: asyncio.Task[Any]) -> None:
    """Raise for a query that is overdue, and keep it from committing. Return if it just has."""
    if transaction.state == "running":
        transaction.state = "abandoned"
    if transaction.state != "committing":
        raise _no_answer()
    if not (await asyncio.wait([task], timeout=_TIMEOUT_SECONDS))[0]:
        raise CommitUnconfirmed(str(_no_answer()))


def _no_answer() -> StoreUnavailable:
    return StoreUnavailable(f"The database did not answer in {_TIMEOUT_SECONDS} seconds.")
