"""A batch's last stage: writes its results to files, in the order of its lines, and ends it."""

import secrets
import time
from typing import Any

from msgspec import json
from sqlalchemy import Connection, Row

from corral.errors import CommitUnconfirmed, StoreUnavailable
from corral.gateway.generation.services import Services
from corral.gateway.http.replies import encode
from corral.gateway.jobs.batch_state import Batch, LineError, Status, read_results, save_batch
from corral.gateway.jobs.leases import Job, hold, remove_job
from corral.gateway.storage.files import FileWriter
from corral.gateway.storage.sweeping import discard_parts

_LINES_AT_ONCE = 200


async def write_output(services: Services, job: Job, batch: Batch) -> None:
    """End a batch. Its results are stored even if its key has no room left."""
    writers: dict[str, FileWriter] = {}
    try:
        await _write_and_end(services, job, batch, writers)
    except CommitUnconfirmed:
        raise  # Its files may be whole.
    except StoreUnavailable:
        # Each later attempt would otherwise leave more on a disk that may be full.
        for writer in writers.values():
            await writer.abandon()
        raise


async def _write_and_end(
    services: Services, job: Job, batch: Batch, writers: dict[str, FileWriter]
) -> None:
    database = services.database.for_job(job.owner)
    status = _final_status(batch)
    last = 0
    while batch.total and (rows := await database.read(read_results, job.id, last, _LINES_AT_ONCE)):
        last = rows[-1].number
        for row in rows:
            if not (row.result or status == "expired"):
                continue
            kind = "output" if row.result and not row.has_failed else "error"
            if kind not in writers:
                name = f"{batch.id}_{kind}.jsonl"
                writers[kind] = FileWriter(database, job.owner, name, "batch_output")
                await database.write(writers[kind].begin, 0)
            await writers[kind].write(row.result or _expired(row))

    def end(connection: Connection) -> None:
        hold(connection, job)
        ids = {
            kind: each.finish(connection, batch.output_seconds).id for kind, each in writers.items()
        }
        batch.output_file_id, batch.error_file_id = ids.get("output"), ids.get("error")
        if status == "expired":
            batch.failed = batch.total - batch.completed
        batch.enter(status)
        kept_until = time.time() + services.settings.storage.file_seconds
        save_batch(connection, batch, size=len(json.encode(batch)), expires=kept_until)
        discard_parts(connection, job.id)
        remove_job(connection, job)

    await database.write(end)


def _final_status(batch: Batch) -> Status:
    if batch.status == "cancelling":
        return "cancelled"
    if not batch.total:
        return "failed" if batch.errors else "expired"
    return "completed" if batch.completed + batch.failed == batch.total else "expired"


def _expired(row: Row[Any]) -> bytes:
    error = line_error(row.number, "batch_expired", "the batch's time ran out (--job-seconds).")
    return encode_result(row.number, row.custom_id.decode(), error=error)


def line_error(number: int, code: str, problem: str, param: str | None = None) -> LineError:
    return LineError(code, f"Line {number}: {problem}", param, number)


def encode_result(
    number: int,
    custom_id: str | None,
    response: dict[str, Any] | None = None,
    error: LineError | None = None,
) -> bytes:
    result = {"id": f"batch_req_{secrets.token_hex(12)}", "custom_id": custom_id, "line": number}
    return encode(result | {"response": response, "error": error}) + b"\n"
