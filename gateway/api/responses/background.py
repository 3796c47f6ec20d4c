"""Responses that run with no client attached, and outlive their gateway."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from sqlalchemy import Connection
from starlette.responses import Response, StreamingResponse

from corral.errors import CorralError, Unavailable
from corral.gateway.accounts.payers import Charge
from corral.gateway.api.fields.jobs import new_job
from corral.gateway.api.responses.background_run import BackgroundRun
from corral.gateway.api.responses.background_state import (
    ResponseFinisher,
    UnfinishedResponse,
    add_response,
    stored_size,
)
from corral.gateway.api.responses.output import new_response, status_event
from corral.gateway.api.responses.request import ResponsesRequest
from corral.gateway.api.responses.store import ResponseStore, new_response_id
from corral.gateway.generation.answering import prepare_generation
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.services import Services
from corral.gateway.http.bodies import invalid_field
from corral.gateway.http.errors import openai_error
from corral.gateway.http.replies import encode
from corral.gateway.http.sse import STREAM_HEADERS, named_event
from corral.gateway.jobs.attempts import Attempts
from corral.gateway.jobs.events import EventChunk, EventLog
from corral.gateway.jobs.leases import Job, hold, seize
from corral.gateway.jobs.runner import JobRunner
from corral.gateway.storage.sweeping import discard
from corral.gateway.storage.tables import background_responses
from corral.runtime.fair_semaphore import FairSemaphore

_RECHECK_SECONDS = 10
_PREPARED_AT_ONCE = 16


class BackgroundResponses:
    """Starts, runs, streams and cancels background responses."""

    def __init__(self, services: Services, store: ResponseStore, runner: JobRunner) -> None:
        self._services = services
        self._store = store
        self._runner = runner
        self._preparing = FairSemaphore(_PREPARED_AT_ONCE, per_tenant=_PREPARED_AT_ONCE // 4)
        self.events = EventLog(services.database)
        self._finisher = ResponseFinisher(services, self.events, store.seconds)

    async def create(self, body: ResponsesRequest, context: RequestContext) -> dict[str, Any]:
        """Check a request as if it were to run now, and queue it. Return the response."""
        model = context.check_name(body.model)
        if body.store is False or not self._store.room:
            reason = "store is false" if self._store.room else "this gateway stores no responses"
            raise invalid_field("background", f"is true, but {reason}.")
        storage = self._services.settings.storage
        job = new_job(context, new_response_id(in_background=True), "response", [model])
        with self._runner.arriving(job):
            # A burst is prepared a few at a time, and other requests run between them.
            async with self._preparing.turn(context.tenant):
                await self._services.database.priority.give_way()
                stored = await self._prepare(body, context, job)
                await asyncio.sleep(0)
            # It gives way as a job does, but does not queue behind its key's running ones.
            database = self._services.database.for_job(f"{context.owner} arriving")
            adding = database.write(add_response, job, stored, storage, self._store.seconds)
            await self._runner.add(job, adding)
        return stored.response

    async def _prepare(
        self, body: ResponsesRequest, context: RequestContext, job: Job
    ) -> UnfinishedResponse:
        items = await body.items(context, self._store)
        await context.with_fallbacks(lambda: body.find_model(items, context))
        await context.check_quotas()
        generation = await prepare_generation(context, lambda _: body.to_request(items, context))
        response = new_response(job.id, body.echo(generation), is_stored=True)
        response |= {"background": True, "status": "queued", "output": []}
        opening = status_event("created", response, 0) + status_event("queued", response, 1)

        def to_store() -> UnfinishedResponse:
            fields = body.model_dump(by_alias=True, exclude_unset=True, exclude={"input"})
            history = [item.model_dump(exclude_unset=True) for item in items.values()]
            request = encode(fields | {"model": job.models[0]})
            return UnfinishedResponse(
                response, request, encode(history), [EventChunk(job.id, 0, opening)]
            )

        return await context.threads.run_unless_small(to_store)

    async def run(self, job: Job) -> None:
        """Run a response to its end, which may be a failure."""
        size = await self._services.database.for_job(job.owner).read(stored_size, job)
        attempts = Attempts(self._services, job, "/v1/responses")
        try:
            if job.seconds_left <= 0:
                raise TimeoutError
            async with asyncio.timeout(job.seconds_left):
                await attempts.run(BackgroundRun(job, self.events, self._finisher, attempts), size)
        except TimeoutError:
            late = f"The response did not end in time (--job-seconds). {attempts.waiting_for or ''}"
            await self._fail(job, Unavailable(late.strip()), attempts)
        except CorralError as error:
            await self._fail(job, error, attempts)
        finally:
            attempts.close()

    async def cancel(
        self, context: RequestContext, response_id: str, *, and_delete: bool = False
    ) -> None:
        """End a response at its last stored event, whichever gateway runs it."""

        def cancel(connection: Connection) -> list[Charge]:
            job = seize(connection, response_id)
            charges = self._finisher.cut_short(connection, job) if job else []
            if and_delete:
                discard(connection, background_responses, response_id)
            return charges

        await self._finisher.commit(context.database, cancel)
        self._runner.note_cancelled()

    def stream(self, context: RequestContext, response_id: str, after: int) -> Response:
        """Return the stream of a response's events after a sequence number."""
        keep_alive = self._services.settings.keep_alive_seconds
        # A comment, because every gateway must give the same events the same numbers.
        filler = b": keep-alive\n\n" if keep_alive else b""
        seconds = keep_alive or _RECHECK_SECONDS

        async def events() -> AsyncIterator[bytes]:
            try:
                async for some in self.events.follow(context.database, response_id, after, seconds):
                    yield some or filler
            except CorralError as error:
                # The stream's own error, not the response's, so it has no number.
                yield named_event("error", **openai_error(context.fail(error)))

        return StreamingResponse(events(), headers=STREAM_HEADERS)

    async def _fail(self, job: Job, error: CorralError, attempts: Attempts) -> None:
        usage = attempts.context.bill.usage if attempts.context else None

        def fail(connection: Connection) -> list[Charge]:
            hold(connection, job)
            return self._finisher.cut_short(connection, job, error, usage)

        await self._finisher.commit(self._services.database.for_job(job.owner), fail)
