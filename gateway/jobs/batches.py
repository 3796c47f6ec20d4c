"""Takes a batch through its stages, and runs the lines that have no result yet."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from msgspec import Raw, json
from sqlalchemy import Connection, Row, bindparam, update

from corral.errors import CorralError
from corral.gateway.accounts.payers import Charge
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.services import Services
from corral.gateway.http.errors import openai_error
from corral.gateway.jobs.attempts import Attempts
from corral.gateway.jobs.batch_input import read_input
from corral.gateway.jobs.batch_output import encode_result, line_error, write_output
from corral.gateway.jobs.batch_state import (
    Batch,
    find_batch,
    read_body,
    read_open_lines,
    save_batch,
)
from corral.gateway.jobs.leases import Job, hold
from corral.gateway.storage.tables import batch_lines

Endpoint = Callable[[RequestContext, bytes], Awaitable[bytes]]
"""Returns the JSON that a route answers to a body."""


class _Outcome(NamedTuple):
    number: int
    result: bytes
    has_failed: bool
    charge: Charge | None


async def run_batch(services: Services, endpoints: Mapping[str, Endpoint], job: Job) -> None:
    """Run a batch from where it stands."""
    database = services.database.for_job(job.owner)
    batch = await database.read(find_batch, job.owner, job.id)
    if batch.status == "validating" and job.seconds_left > 0:
        async with services.job_memory.reading_file(job.owner, batch.input_bytes):
            await read_input(services, job, batch)
        return  # Its lines are for whichever gateway serves their models.
    if batch.status == "in_progress":
        await _LineRunner(services, job, batch, endpoints[batch.endpoint]).run()
        await database.write(_finalize, job, batch)
    await write_output(services, job, batch)


def _finalize(connection: Connection, job: Job, batch: Batch) -> None:
    hold(connection, job)
    batch.enter("finalizing")
    save_batch(connection, batch)


class _LineRunner:
    """Keeps a bounded number of a batch's lines running, and stores their results."""

    def __init__(self, services: Services, job: Job, batch: Batch, endpoint: Endpoint) -> None:
        self._services = services
        self._job = job
        self._batch = batch
        self._endpoint = endpoint
        self._database = services.database.for_job(job.owner)
        self._running: dict[asyncio.Task[_Outcome], Attempts] = {}
        self._upcoming = deque[Row[Any]]()
        self._last_read = 0

    async def run(self) -> None:
        """Return when every line has its result, or at the batch's deadline."""
        try:
            while self._job.seconds_left > 0 and await self._top_up():
                done, _ = await asyncio.wait(
                    self._running, timeout=1, return_when=asyncio.FIRST_COMPLETED
                )
                # Shielded, or a cancellation could come between storing and charging.
                await asyncio.shield(self._store([task.result() for task in done]))
                for task in done:
                    self._running.pop(task).close()
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
            for attempts in self._running.values():
                attempts.close()

    async def _top_up(self) -> bool:
        """Start further lines while there is room. Return whether any line runs."""
        while len(self._running) < (room := self._room()):
            if not self._upcoming:
                rows = await self._database.read(
                    read_open_lines, self._job.id, self._last_read, room
                )
                if not rows:
                    break
                self._upcoming, self._last_read = deque(rows), rows[-1].number
            attempts = Attempts(self._services, self._job, self._batch.endpoint)
            task = asyncio.create_task(self._answer(self._upcoming.popleft(), attempts))
            self._running[task] = attempts
            await asyncio.sleep(0)  # Its prompt is built now, and live requests get their turn.
        return bool(self._running)

    def _room(self) -> int:
        fleet, workers = self._services.fleet, set()
        for name in self._job.models:
            for model in fleet.models_behind(name, with_fallbacks=False):
                workers |= set(fleet.ready_links(model) if isinstance(model, Pool) else ())
        return self._services.settings.storage.batch_concurrency * max(len(workers), 1)

    async def _answer(self, row: Row[Any], attempts: Attempts) -> _Outcome:
        async def attempt(context: RequestContext) -> bytes:
            request = row.body or await self._database.read(read_body, self._job.id, row.number)
            return await self._endpoint(context, request)

        error = None
        try:
            reply = await attempts.run(attempt, row.size)
            status, body = 200, Raw(reply)
        except CorralError as failure:
            status, body = failure.status, Raw(json.encode(openai_error(failure)))
            error = line_error(row.number, failure.code, str(failure), failure.param)
        context = attempts.context
        assert context
        response = {"status_code": status, "request_id": context.request_id, "body": body}
        if context.ignored:
            response["ignored"] = list(context.ignored)
        result = encode_result(row.number, row.custom_id.decode(), response, error)
        return _Outcome(row.number, result, bool(error), context.bill.charge)

    async def _store(self, outcomes: list[_Outcome]) -> None:
        reasons = (attempts.waiting_for for attempts in self._running.values())
        waiting_for = None if outcomes else next(filter(None, reasons), None)
        if outcomes or waiting_for != self._batch.waiting_for:
            self._batch.waiting_for = waiting_for
            await self._database.write(self._write, outcomes)
        await self._services.accounts.note_stored([each.charge for each in outcomes if each.charge])

    def _write(self, connection: Connection, outcomes: list[_Outcome]) -> None:
        """Store results and their usage together, so that each is there once or not at all."""
        job, batch = self._job, self._batch
        hold(connection, job)
        if outcomes:
            is_its = (batch_lines.c.id == job.id) & (batch_lines.c.number == bindparam("line"))
            rows = [
                {"line": each.number, "result": each.result, "has_failed": each.has_failed}
                for each in outcomes
            ]
            connection.execute(update(batch_lines).where(is_its).values(body=None), rows)
        charges = [each.charge for each in outcomes if each.charge]
        self._services.accounts.store(connection, charges)
        for charge in charges:
            batch.usage.add(charge.usage)
        batch.failed += sum(each.has_failed for each in outcomes)
        batch.completed += sum(not each.has_failed for each in outcomes)
        save_batch(connection, batch)
