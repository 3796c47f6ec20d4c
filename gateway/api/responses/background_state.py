"""What is stored of a background response while it runs."""

import time
from dataclasses import dataclass
from typing import Any

from msgspec import Struct, json, msgpack
from sqlalchemy import Connection, insert, select, update

from corral.gateway.jobs.events import EventChunk, add_chunks, read_chunks
from corral.gateway.jobs.leases import Job, LeaseLost, add_job, hold
from corral.gateway.output.stream import Usage
from corral.gateway.storage.owned import check_room
from corral.gateway.storage.tables import background_responses as table
from corral.protocol.wire import Output
from corral.settings import StorageSettings


class AnswerOrigin(Struct):
    """What an answer began on, and must stay with."""

    may_call: bool
    fingerprint: str | None = None
    """None in an answer that an earlier release began."""


class Progress(Struct):
    """What a chunk of events was made from. The first with outputs has the `origin`."""

    outputs: list[Output]
    usage: Usage
    origin: AnswerOrigin | None = None


@dataclass
class UnfinishedResponse:
    """A response's row, and the events that it has so far."""

    response: dict[str, Any]
    request: bytes
    input: bytes
    chunks: list[EventChunk]

    @property
    def next_number(self) -> int:
        return self.chunks[-1].next_number

    def progress(self) -> list[Progress]:
        return [
            msgpack.decode(each.progress, type=Progress) for each in self.chunks if each.progress
        ]


def add_response(
    connection: Connection,
    job: Job,
    stored: UnfinishedResponse,
    settings: StorageSettings,
    seconds: int,
) -> None:
    row = {
        "response": json.encode(stored.response),
        "request": stored.request,
        "input": stored.input,
    }
    size = sum(map(len, row.values()))
    check_room(connection, job.owner, size, settings.max_storage_bytes)
    add_job(connection, job, settings.max_jobs)
    times = {"created": time.time(), "expires": job.deadline + seconds}
    connection.execute(
        insert(table), row | times | {"id": job.id, "owner": job.owner, "size": size}
    )
    add_chunks(connection, *stored.chunks)


def stored_size(connection: Connection, job: Job) -> int:
    return connection.scalar(select(table.c.size).where(table.c.id == job.id)) or 0


def read_response(connection: Connection, job: Job) -> UnfinishedResponse:
    row = connection.execute(select(table).where(table.c.id == job.id)).first()
    if not (row and row.request):
        raise LeaseLost
    return UnfinishedResponse(
        json.decode(row.response), row.request, row.input, read_chunks(connection, job.id)
    )


def mark_in_progress(connection: Connection, job: Job, response: bytes, chunk: EventChunk) -> None:
    hold(connection, job)
    connection.execute(update(table).where(table.c.id == job.id).values(response=response))
    add_chunks(connection, chunk)
