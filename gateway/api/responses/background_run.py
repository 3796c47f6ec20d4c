"""Generates a background response, from its start or from where another gateway left it."""

import dataclasses
import functools
import time

from msgspec import Raw, Struct, json, msgpack
from sqlalchemy import Connection

from corral.errors import Conflict
from corral.gateway.accounts.payers import Charge
from corral.gateway.api.responses.background_state import (
    AnswerOrigin,
    Progress,
    ResponseFinisher,
    UnfinishedResponse,
    mark_in_progress,
    read_response,
)
from corral.gateway.api.responses.input import InputItem
from corral.gateway.api.responses.output import ResponseWriter
from corral.gateway.api.responses.request import ResponsesRequest
from corral.gateway.generation.answering import Generation, prepare_generation
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.request import GenerationRequest
from corral.gateway.http.replies import encode
from corral.gateway.http.sse import event_data
from corral.gateway.jobs.attempts import Attempts
from corral.gateway.jobs.events import EventChunk, EventLog
from corral.gateway.jobs.leases import Job, hold

_USAGE_SECONDS = 1


class _Closing(Struct):
    response: Raw


@dataclasses.dataclass
class BackgroundRun:
    """One attempt at a background response. All that it knows comes from the database."""

    job: Job
    events: EventLog
    finisher: ResponseFinisher
    attempts: Attempts

    async def __call__(self, context: RequestContext) -> None:
        database, job = context.database, self.job
        stored = await database.read(read_response, job)
        context.size = len(stored.request) + len(stored.input)
        body, items = await context.threads.run_unless_small(lambda: _read_request(stored))
        progress = stored.progress()
        origin = next((each.origin for each in progress if each.origin), None)

        if origin and origin.model:
            context.stay_with(job.models[0], origin.model)
        generation = await prepare_generation(
            context, functools.partial(self._build, body, items, origin)
        )
        outputs = (output for each in progress for output in each.outputs)
        replaying = context.threads.for_size(sum(len(chunk.events) for chunk in stored.chunks))
        await replaying.run_unless_small(lambda: generation.resume(outputs))
        sent = generation.output.take()
        await generation.start()

        writer = ResponseWriter(generation, body, stored.response)
        writer.go_on_after(sent, stored.next_number)
        if generation.on_workers.request.input.checked and not body.stream:
            await self._wait_for_check(context, generation, writer)
        await self._write(context, generation, writer, is_new=not origin)

    async def _build(
        self,
        body: ResponsesRequest,
        items: dict[str, InputItem],
        origin: AnswerOrigin | None,
        context: RequestContext,
    ) -> GenerationRequest:
        request = await body.to_request(items, context)
        assert isinstance(request, GenerationRequest)  # No provider takes a background response.
        if origin and origin.fingerprint not in (None, request.pool.fingerprint):
            raise Conflict(f"{request.pool.name} was replaced by another revision in mid-answer.")
        if choose := request.input.choose_call_or_answer:
            may_call = origin.may_call if origin else None
            request = dataclasses.replace(request, input=await choose(may_call))
        return dataclasses.replace(request, call_seed=self.job.id)

    async def _wait_for_check(
        self, context: RequestContext, generation: Generation, writer: ResponseWriter
    ) -> None:
        """Store none of the answer before its check, so that it can be generated again.

        Its usage is stored as it grows, because a cancellation charges what is stored.
        """
        job, due = self.job, 0.0

        def is_early() -> bool:
            return time.monotonic() < due

        while generation.output.unfinished:
            if not is_early():
                progress = msgpack.encode(Progress([], generation.usage))
                chunk = EventChunk(job.id, writer.next_number, writer.keep_alive(), progress)
                await context.database.write(
                    mark_in_progress, job, encode(writer.response()), chunk
                )
                due = time.monotonic() + _USAGE_SECONDS
            await generation.wait(flush=is_early)

    async def _write(
        self,
        context: RequestContext,
        generation: Generation,
        writer: ResponseWriter,
        *,
        is_new: bool,
    ) -> None:
        """Store the events as they come, each with the outputs that it was made from."""
        database, job, run = context.database, self.job, generation.on_workers
        while True:
            number = writer.next_number
            opened = encode(writer.response()) if is_new else b""
            deltas = generation.output.take()
            events = writer.keep_alive() if is_new and deltas else b""
            for delta in deltas:
                write = functools.partial(writer.events, delta)
                events += await generation.threads(delta).run_unless_small(write)
            if not generation.output.unfinished:
                break
            if events:
                origin = _origin_of(run.request) if is_new else None
                progress = Progress(run.take_recorded(), generation.usage, origin)
                chunk = EventChunk(job.id, number, events, msgpack.encode(progress))
                if is_new:
                    await database.write(mark_in_progress, job, opened, chunk)
                    self.events.note_stored()
                else:
                    await self.events.append(job, chunk)
                self.attempts.note_progress()
                is_new = False
            await generation.wait()
        last = EventChunk(job.id, number, events + await writer.closing())
        # From the event, because a response made anew could have a later `completed_at`.
        response = bytes(json.decode(event_data(last.each_event()[-1]), type=_Closing).response)

        def finish(connection: Connection) -> list[Charge]:
            hold(connection, job)
            return self.finisher.finish(connection, job, response, last, generation.usage)

        await self.finisher.commit(database, finish)


def _read_request(stored: UnfinishedResponse) -> tuple[ResponsesRequest, dict[str, InputItem]]:
    body = ResponsesRequest.model_validate(json.decode(stored.request))
    items = enumerate(json.decode(stored.input))
    return body, {f"input[{index}]": InputItem.from_stored(item) for index, item in items}


def _origin_of(request: GenerationRequest) -> AnswerOrigin:
    may_call = request.input.format.tool_use is not None
    return AnswerOrigin(may_call, request.pool.fingerprint, request.pool.name)
