"""OpenAI's batches."""

import time
from typing import Annotated, Any, Literal

from fastapi import Query
from pydantic import Field
from starlette.responses import Response

from corral.gateway.api.fields.jobs import Runner, new_job
from corral.gateway.api.fields.output import list_body, response_usage_body
from corral.gateway.http.bodies import Body, Int, invalid_field
from corral.gateway.http.replies import encode, json_reply
from corral.gateway.http.routing import Context, new_router
from corral.gateway.jobs import batch_state
from corral.gateway.jobs.batch_state import Batch
from corral.gateway.storage.owned import ListPage, new_id

router = new_router("OpenAI")

_MAX_METADATA_BYTES = 2**16


class Expiry(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[Int, Field(ge=1)]


class BatchRequest(Body):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"]
    completion_window: Literal["24h"] = "24h"
    metadata: dict[str, str] = {}
    output_expires_after: Expiry | None = None

    def output_seconds(self, longest: int) -> int:
        seconds = self.output_expires_after.seconds if self.output_expires_after else longest
        if seconds > longest:
            param = "output_expires_after.seconds"
            raise invalid_field(param, f"is {seconds}; the limit is {longest} (--file-seconds).")
        return seconds


@router.post("/v1/batches")
async def create_batch(body: BatchRequest, context: Context, runner: Runner) -> Response:
    """Run each line of a file as a request, on the capacity that live requests leave."""
    storage = context.services.settings.storage
    if (size := len(encode(body.metadata))) > _MAX_METADATA_BYTES:
        raise invalid_field("metadata", f"has {size} bytes; the limit is {_MAX_METADATA_BYTES}.")
    job = new_job(context, new_id("batch_"), "batch", models=[])
    batch = Batch(
        id=job.id,
        endpoint=body.endpoint,
        input_file_id=body.input_file_id,
        metadata=body.metadata,
        served=context.models.names(),
        output_seconds=body.output_seconds(storage.file_seconds),
        created_at=int(time.time()),
        expires_at=int(job.deadline),
    )
    await runner.add(job, context.database.write(batch_state.add_batch, batch, job, storage))
    return json_reply(_batch_body(batch))


@router.get("/v1/batches")
async def list_batches(
    context: Context, limit: Annotated[int, Query(ge=1, le=100)] = 20, after: str | None = None
) -> Response:
    """List the key's batches, newest first."""
    batches, has_more = await context.database.read(
        batch_state.list_batches, context.owner, ListPage(limit, after)
    )
    return json_reply(list_body([_batch_body(batch) for batch in batches], has_more))


@router.get("/v1/batches/{batch_id}")
async def get_batch(batch_id: str, context: Context) -> Response:
    """Return a batch with its progress."""
    batch = await context.database.read(batch_state.find_batch, context.owner, batch_id)
    return json_reply(_batch_body(batch))


@router.post("/v1/batches/{batch_id}/cancel")
async def cancel_batch(batch_id: str, context: Context, runner: Runner) -> Response:
    """Stop a batch. The lines that are done keep their results."""
    batch = await context.database.write(batch_state.cancel_batch, context.owner, batch_id)
    runner.note_cancelled()
    return json_reply(_batch_body(batch))


def _batch_body(batch: Batch) -> dict[str, Any]:
    body = {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.models[0] if len(batch.models) == 1 else None,
        "input_file_id": batch.input_file_id,
        "completion_window": "24h",
        "status": batch.status,
        "waiting_for": batch.waiting_for,
        "errors": {"object": "list", "data": batch.errors} if batch.errors else None,
        "output_file_id": batch.output_file_id,
        "error_file_id": batch.error_file_id,
        "created_at": batch.created_at,
        "expires_at": batch.expires_at,
        **{f"{status}_at": when for status, when in batch.times.items()},
        "request_counts": {
            "total": batch.total,
            "completed": batch.completed,
            "failed": batch.failed,
        },
        "usage": response_usage_body(batch.usage),
        "metadata": batch.metadata,
    }
    return {name: value for name, value in body.items() if value is not None}
