"""What is stored of a batch as a whole, and the queries that its routes need."""

import time
from typing import Any, Literal

from msgspec import Struct, field, json
from sqlalchemy import Connection, Row, case, func, insert, select, update

from corral.errors import Conflict, InvalidRequest, NotFound, quote
from corral.gateway.jobs.leases import Job, LeaseLost, add_job, seize
from corral.gateway.output.stream import Usage
from corral.gateway.storage.files import find_file
from corral.gateway.storage.owned import ListPage, check_room, list_page, owned_by
from corral.gateway.storage.tables import batch_lines, batches
from corral.settings import FREE_BYTES, StorageSettings

Status = Literal[
    "validating",
    "in_progress",
    "finalizing",
    "cancelling",
    "completed",
    "failed",
    "expired",
    "cancelled",
]

_NEVER = 1e18
_BYTES_AT_ONCE = 2**22


class LineError(Struct):
    """Why a line failed or, with no line, the whole batch."""

    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Batch(Struct, kw_only=True):
    """A batch's state. It changes only under the lock of its job."""

    id: str
    endpoint: str
    input_file_id: str
    input_bytes: int = 0
    metadata: dict[str, str]
    served: list[str]
    """The models that its key could use when it was made. A line for another one fails."""
    output_seconds: int
    created_at: int
    expires_at: int
    status: Status = "validating"
    times: dict[Status, int] = {}
    """When it entered each later status."""
    models: list[str] = []
    total: int = 0
    completed: int = 0
    failed: int = 0
    usage: Usage = field(default_factory=lambda: Usage(0))
    errors: list[LineError] = []
    waiting_for: str | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None

    def enter(self, status: Status) -> None:
        self.status, self.waiting_for = status, None
        self.times[status] = int(time.time())


def add_batch(connection: Connection, batch: Batch, job: Job, settings: StorageSettings) -> None:
    file = find_file(connection, job.owner, batch.input_file_id, "input_file_id")
    if file.purpose != "batch":
        raise InvalidRequest(
            f"input_file_id names a file with the purpose {file.purpose}; it needs batch.",
            param="input_file_id",
        )
    batch.input_bytes = file.size
    check_room(connection, job.owner, file.size, settings.max_storage_bytes)
    add_job(connection, job, settings.max_jobs, batch.input_file_id)
    row = {"id": batch.id, "owner": job.owner, "created": time.time(), "expires": _NEVER}
    connection.execute(insert(batches), row | {"size": file.size, "state": json.encode(batch)})


def find_batch(connection: Connection, owner: str, batch_id: str) -> Batch:
    query = select(batches.c.state).where(owned_by(batches, owner), batches.c.id == batch_id)
    if state := connection.scalar(query):
        return json.decode(state, type=Batch)
    raise NotFound(
        f"batch_id is {quote(batch_id)}, which is not stored. A batch is kept for the key that "
        "made it, for as long as files are (--file-seconds).",
        param="batch_id",
    )


def list_batches(connection: Connection, owner: str, page: ListPage) -> tuple[list[Batch], bool]:
    rows, has_more = list_page(connection, batches, owned_by(batches, owner), page)
    return [json.decode(row.state, type=Batch) for row in rows], has_more


def save_batch(connection: Connection, batch: Batch, **columns: Any) -> None:
    changed = update(batches).where(batches.c.id == batch.id)
    connection.execute(changed.values(state=json.encode(batch), **columns))


def cancel_batch(connection: Connection, owner: str, batch_id: str) -> Batch:
    """Stop a batch's lines. Its job then only writes the results that it has."""
    batch = find_batch(connection, owner, batch_id)
    if batch.status in ("cancelling", "cancelled"):
        return batch
    is_unfinished = seize(connection, batch_id)
    batch = find_batch(connection, owner, batch_id)  # Only now can it no longer change.
    if not is_unfinished:
        raise Conflict(f"The batch is {batch.status}, so it cannot be cancelled.")
    batch.enter("cancelling")
    save_batch(connection, batch)
    return batch


def read_open_lines(
    connection: Connection, batch_id: str, after: int, count: int
) -> list[Row[Any]]:
    """Return the next lines that have no result, each with its size and, if small, its body."""
    columns = batch_lines.c
    size = func.length(columns.body)
    body = case((size <= FREE_BYTES, columns.body))
    query = select(columns.number, columns.custom_id, size.label("size"), body.label("body"))
    query = query.where(columns.id == batch_id, columns.number > after, size.is_not(None))
    return list(connection.execute(query.order_by(columns.number).limit(count)))


def read_body(connection: Connection, batch_id: str, number: int) -> bytes:
    columns = batch_lines.c
    query = select(columns.body).where(columns.id == batch_id, columns.number == number)
    body: bytes | None = connection.scalar(query)
    if body is None:
        raise LeaseLost  # Another gateway has answered it.
    return body


def read_results(connection: Connection, batch_id: str, after: int, count: int) -> list[Row[Any]]:
    """Return the next lines with their results, but no more of them than fill a few megabytes."""
    columns = batch_lines.c
    are_next = (columns.id == batch_id) & (columns.number > after)
    sizes = select(columns.number, func.length(columns.result)).where(are_next)
    last, total = after, 0
    for number, size in connection.execute(sizes.order_by(columns.number).limit(count)).all():
        if total < _BYTES_AT_ONCE:
            last, total = number, total + (size or 0)
    query = select(columns.number, columns.custom_id, columns.has_failed, columns.result)
    return list(
        connection.execute(query.where(are_next, columns.number <= last).order_by(columns.number))
    )
