"""What is stored of a background response while it runs, and when it ends."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from msgspec import Struct, json, msgpack
from sqlalchemy import Connection, func, insert, select, update

from corral.errors import CorralError
from corral.gateway.accounts.payers import Charge
from corral.gateway.api.fields.output import response_usage_body
from corral.gateway.api.responses.output import failure_events, status_event
from corral.gateway.generation.services import Services
from corral.gateway.http.sse import event_data
from corral.gateway.jobs.events import EventChunk, EventLog, add_chunks, read_chunks
from corral.gateway.jobs.leases import Job, LeaseLost, add_job, hold, remove_job
from corral.gateway.output.stream import Usage
from corral.gateway.storage.owned import check_room
from corral.gateway.storage.tables import background_responses as table
from corral.gateway.storage.tables import response_events
from corral.protocol.wire import Output
from corral.runtime.database import Queries
from corral.settings import StorageSettings


class AnswerOrigin(Struct):
    """What an answer began on, and must stay with."""

    may_call: bool
    fingerprint: str | None = None
    """None in an answer that an earlier release began."""
    model: str | None = None


class _OfModel(Struct):
    model: str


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


class ResponseFinisher:
    """A response's last events, its final state and its usage go into one transaction."""

    def __init__(self, services: Services, events: EventLog, seconds: int) -> None:
        self._services, self._events = services, events
        self._seconds = seconds
        """How long a response is kept from its end."""

    async def commit(self, database: Queries, end: Callable[[Connection], list[Charge]]) -> None:
        """Run the transaction that ends a response, and then charge its key's quota."""

        async def write_and_charge() -> None:
            charges = await database.write(end)
            self._events.note_stored()
            await self._services.accounts.note_stored(charges)

        await asyncio.shield(write_and_charge())  # No cancellation may come between the two.

    def finish(
        self,
        connection: Connection,
        job: Job,
        response: bytes,
        last: EventChunk,
        usage: Usage | None,
    ) -> list[Charge]:
        add_chunks(connection, last._replace(is_last=True))
        is_its = response_events.c.id == job.id
        events = select(func.sum(func.length(response_events.c.events))).where(is_its)
        size = func.length(table.c.input) + len(response) + events.scalar_subquery()
        final = {"response": response, "request": None, "expires": time.time() + self._seconds}
        connection.execute(update(table).where(table.c.id == job.id).values(size=size, **final))
        model = json.decode(response, type=_OfModel).model
        payer = self._services.directory.payer_for_job(job.owner, job.key, job.models[0], model)
        charges = [Charge(payer, usage)] if usage else []
        self._services.accounts.store(connection, charges)
        remove_job(connection, job)
        return charges

    def cut_short(
        self,
        connection: Connection,
        job: Job,
        error: CorralError | None = None,
        usage: Usage | None = None,
    ) -> list[Charge]:
        """End a response where its stored events end: as failed, or with no error as cancelled.

        That takes neither its model nor the gateway that ran it, which may know a later `usage`.
        """
        stored = read_response(connection, job)
        if not (usage and usage.completion_tokens):
            usage = next((progress.usage for progress in reversed(stored.progress())), None)
        response = stored.response | {"output": _output_of(stored.chunks)}
        if usage:
            response["usage"] = response_usage_body(usage)
        if error:
            response, events = failure_events(response, error, stored.next_number)
        else:
            response["status"] = "cancelled"
            # OpenAI has no event for this, and a stream should not end as if it were cut.
            events = status_event("incomplete", response, stored.next_number)
        last = EventChunk(job.id, stored.next_number, events)
        return self.finish(connection, job, json.encode(response), last, usage)


def _output_of(chunks: Iterable[EventChunk]) -> list[dict[str, Any]]:
    """Return the output items that these events have built. An open one is incomplete."""
    items: list[dict[str, Any]] = []
    for text in (event for chunk in chunks for event in chunk.each_event()):
        event = json.decode(event_data(text))
        match event["type"].split(".")[1:]:
            case ["output_item", "added"]:
                items.append(event["item"] | {"status": "incomplete"})
            case ["output_item", "done"]:
                items[-1] = event["item"]
            case ["content_part", "added"]:
                items[-1]["content"] = [event["part"]]
            case ["function_call_arguments", "delta"]:
                items[-1]["arguments"] += event["delta"]
            case ["custom_tool_call_input", "delta"]:
                items[-1]["input"] += event["delta"]
            case [_, "delta"]:
                (part,) = items[-1]["content"]
                part["text"] += event["delta"]
                if "logprobs" in event:
                    part["logprobs"] += event["logprobs"]
    return items
