"""The stored events of background responses. A client gets an event only once it is stored."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from typing import NamedTuple

from sqlalchemy import Connection, func, insert, select, tuple_

from corral.errors import NotFound, StoreUnavailable
from corral.gateway.jobs.leases import Job, LeaseLost, lock
from corral.gateway.storage.tables import response_events
from corral.runtime.database import Database, Queries
from corral.runtime.waiting import wait_at_most

# All responses share one commit and one query in this time, however many there are.
_COMMIT_SECONDS = 0.1
_POLL_SECONDS = 0.1
_CHUNKS_AT_ONCE = 200
_END_OF_EVENT = b"\n\n"

_Place = tuple[str, int]


class EventChunk(NamedTuple):
    """Server-sent events that follow each other, and are stored together."""

    id: str
    """The response's."""
    number: int
    """The sequence number of the first."""
    events: bytes
    progress: bytes | None = None
    """What another gateway needs to go on after these."""
    is_last: bool = False

    @property
    def next_number(self) -> int:
        return self.number + self.events.count(_END_OF_EVENT)

    def each_event(self) -> list[bytes]:
        return [event + _END_OF_EVENT for event in self.events.split(_END_OF_EVENT)[:-1]]


def add_chunks(connection: Connection, *chunks: EventChunk) -> None:
    connection.execute(insert(response_events), [chunk._asdict() for chunk in chunks])


def read_chunks(
    connection: Connection, response_id: str, number: int = 0, limit: int | None = None
) -> list[EventChunk]:
    """Return a response's chunks from the one that has this event, or else from its last."""
    columns = response_events.c
    is_its = columns.id == response_id
    first = select(func.max(columns.number)).where(is_its, columns.number <= number)
    query = select(response_events).where(is_its, columns.number >= first.scalar_subquery())
    return [
        EventChunk(*row) for row in connection.execute(query.order_by(columns.number).limit(limit))
    ]


class EventLog:
    """Stores and follows the events of all of a gateway's background responses."""

    def __init__(self, database: Database) -> None:
        self._database = database.for_job()
        self._unwritten: list[tuple[Job, EventChunk, asyncio.Future[None]]] = []
        self._awaited = defaultdict[_Place, list[asyncio.Future[EventChunk]]](list)
        self._writer: asyncio.Task[None] | None = None
        self._poller: asyncio.Task[None] | None = None
        self._has_news = asyncio.Event()
        self._is_closed = False

    async def append(self, job: Job, chunk: EventChunk) -> None:
        """Return once the chunk is stored. Raise `LeaseLost` if the job is no longer ours."""
        stored = asyncio.Future[None]()
        self._unwritten.append((job, chunk, stored))
        if not self._writer or self._writer.done():
            self._writer = asyncio.create_task(self._write())
        await stored

    def note_stored(self) -> None:
        """Have the followers look for new chunks now."""
        self._has_news.set()

    async def follow(
        self, database: Queries, response_id: str, after: int, seconds: float
    ) -> AsyncIterator[bytes]:
        """Yield the events after a sequence number as they come, and b"" after a silence."""
        number, is_behind = after + 1, True
        while not self._is_closed:
            if is_behind:
                chunks = await database.read(read_chunks, response_id, number, _CHUNKS_AT_ONCE)
                if not chunks:
                    raise NotFound(f"{response_id} has been deleted.")
                is_behind = len(chunks) == _CHUNKS_AT_ONCE
            elif not (chunks := await self._next(response_id, number, seconds)):
                is_behind = True
                yield b""
            for chunk in chunks:
                if events := chunk.each_event()[max(after + 1 - chunk.number, 0) :]:
                    yield b"".join(events)
                if chunk.is_last:
                    return
                number = chunk.next_number
                after = max(after, number - 1)
        raise StoreUnavailable("The gateway is shutting down.")

    def close(self) -> None:
        """End the streams, so that their clients go on at another gateway."""
        self._is_closed = True
        self._has_news.set()

    async def _write(self) -> None:
        while self._unwritten:
            batch, self._unwritten = self._unwritten, []
            failure: Exception = LeaseLost()
            try:
                held = await self._database.write(_append, [entry[:2] for entry in batch])
            except Exception as error:  # It is raised in those who wait.
                held, failure = set(), error
            for job, _, stored in batch:
                if stored.cancelled():
                    continue
                if job.id in held:
                    stored.set_result(None)
                else:
                    stored.set_exception(failure)
            self.note_stored()
            await asyncio.sleep(_COMMIT_SECONDS)

    async def _next(self, response_id: str, number: int, seconds: float) -> list[EventChunk]:
        """Wait for the chunk that begins at a number. Return none if it does not come in time."""
        place, coming = (response_id, number), asyncio.Future[EventChunk]()
        self._awaited[place].append(coming)
        if not self._poller or self._poller.done():
            self._poller = asyncio.create_task(self._poll())
        try:
            await asyncio.wait([coming], timeout=seconds)
            return [coming.result()] if coming.done() and not coming.cancelled() else []
        finally:
            self._awaited[place].remove(coming)
            if not self._awaited[place]:
                del self._awaited[place]

    async def _poll(self) -> None:
        while self._awaited:
            self._has_news.clear()
            chunks = []
            with contextlib.suppress(StoreUnavailable):  # A follower finds out after its wait.
                chunks = await self._database.read(_chunks_at, list(self._awaited))
            found = {(chunk.id, chunk.number): chunk for chunk in chunks}
            for place, waiters in self._awaited.items():
                for coming in (each for each in waiters if not each.done()):
                    if self._is_closed:
                        coming.cancel()
                    elif place in found:
                        coming.set_result(found[place])
            # Sooner after news, or a follower that is a chunk behind would stay so.
            await wait_at_most(_POLL_SECONDS / (4 if chunks else 1), self._has_news.wait())


def _append(connection: Connection, entries: list[tuple[Job, EventChunk]]) -> set[str]:
    held = lock(connection, [job for job, _ in entries])
    if chunks := [chunk for job, chunk in entries if job.id in held]:
        add_chunks(connection, *chunks)
    return held


def _chunks_at(connection: Connection, places: Collection[_Place]) -> list[EventChunk]:
    columns = response_events.c
    # The first condition is the one for which SQLite uses its index.
    query = select(response_events).where(
        columns.id.in_({response_id for response_id, _ in places}),
        tuple_(columns.id, columns.number).in_(places),
    )
    return [EventChunk(*row) for row in connection.execute(query)]
