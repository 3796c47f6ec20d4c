"""OpenAI's files: documents, and the input and the output of batches."""

import mimetypes
from typing import Annotated, Any, Literal

from fastapi import Query, Request
from sqlalchemy import Connection, Row
from starlette.datastructures import FormData, UploadFile
from starlette.responses import Response, StreamingResponse

from corral.errors import StoreUnavailable, quote
from corral.gateway.api.fields.output import list_body
from corral.gateway.generation.context import RequestContext
from corral.gateway.http.bodies import invalid_field
from corral.gateway.http.forms import file_form, uploaded_file
from corral.gateway.http.replies import json_reply
from corral.gateway.http.routing import Context, new_router
from corral.gateway.storage import files
from corral.gateway.storage.owned import ListPage, check_room

router = new_router("OpenAI")

_SECONDS, _ANCHOR = "expires_after[seconds]", "expires_after[anchor]"
_MAX_NAME = 1024
_PURPOSES = ["batch", "user_data", "assistants"]
_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {"file": {"type": "string", "format": "binary"}, "purpose": {"enum": _PURPOSES}},
}


@router.post(
    "/v1/files",
    openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": _FORM}}}},
)
async def upload_file(request: Request, context: Context) -> Response:
    """Store a batch's input, or a document that messages can name by its id."""
    database, storage = context.database, context.services.settings.storage
    # Refuses before the file is sent, if the database is away or the key's room is gone.
    await database.read(check_room, context.owner, 0, storage.max_storage_bytes)
    async with file_form(request, "file and purpose", _MAX_NAME) as form:
        upload, seconds = _upload(form, context), _lifetime(form, storage.file_seconds)
        purpose = _purpose(form, request)
        writer = files.FileWriter(database, context.owner, upload.filename or "", purpose)

        def begin(connection: Connection) -> None:
            check_room(connection, context.owner, upload.size or 0, storage.max_storage_bytes)
            writer.begin(connection, upload.size or 0)

        await database.write(begin)
        try:
            while part := await upload.read(files.PART_BYTES):
                await writer.write(part)
            return json_reply(_file_body(await database.write(writer.finish, seconds)))
        except StoreUnavailable:
            await writer.abandon()
            raise


@router.get("/v1/files")
async def list_files(
    context: Context,
    purpose: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    after: str | None = None,
) -> Response:
    """List the key's files."""
    page = ListPage(limit, after, order)
    rows, has_more = await context.database.read(files.list_files, context.owner, purpose, page)
    return json_reply(list_body([_file_body(row) for row in rows], has_more))


@router.get("/v1/files/{file_id}")
async def get_file(file_id: str, context: Context) -> Response:
    """Describe a file."""
    return json_reply(_file_body(await _find(context, file_id)))


@router.get("/v1/files/{file_id}/content")
async def get_file_content(file_id: str, context: Context) -> Response:
    """Return a file's bytes."""
    size = (await _find(context, file_id)).size
    # With its length, a client can tell a download that the database has cut short.
    return StreamingResponse(
        files.read_file(context.database, file_id, size),
        headers={"content-length": str(size), "content-type": "application/octet-stream"},
    )


@router.delete("/v1/files/{file_id}")
async def delete_file(file_id: str, context: Context) -> Response:
    """Delete a file. A batch that was made from it goes on."""
    await context.database.write(files.delete_file, context.owner, file_id)
    return json_reply({"id": file_id, "object": "file", "deleted": True})


async def _find(context: RequestContext, file_id: str) -> Row[Any]:
    return await context.database.read(files.find_file, context.owner, file_id, "file_id")


def _upload(form: FormData, context: RequestContext) -> UploadFile:
    context.ignore(name for name in form if name not in ("file", "purpose", _SECONDS, _ANCHOR))
    upload = uploaded_file(form, context.services.settings.storage.max_file_bytes)
    if len(upload.filename or "") > _MAX_NAME:
        raise invalid_field("file", f"has a name of more than {_MAX_NAME} characters.")
    return upload


def _purpose(form: FormData, request: Request) -> str:
    # Anthropic's clients send none, and upload only documents.
    purpose = form.get("purpose", "user_data" if "anthropic-version" in request.headers else None)
    if purpose not in _PURPOSES:
        raise invalid_field("purpose", f"should be batch or user_data; it was {quote(purpose)}.")
    return str(purpose)


def _lifetime(form: FormData, longest: int) -> int:
    if (anchor := form.get(_ANCHOR, "created_at")) != "created_at":
        raise invalid_field(_ANCHOR, f"should be created_at; it was {quote(anchor)}.")
    seconds = str(form.get(_SECONDS, longest))
    if not (seconds.isdecimal() and 1 <= int(seconds) <= longest):
        raise invalid_field(
            _SECONDS, f"should be from 1 to {longest} (--file-seconds); it was {quote(seconds)}."
        )
    return int(seconds)


def _file_body(row: Row[Any]) -> dict[str, Any]:
    return {
        "id": row.id,
        "object": "file",
        "bytes": row.size,
        "created_at": int(row.created),
        "expires_at": int(row.expires),
        "filename": row.name,
        "purpose": row.purpose,
        "status": "processed",
        # Anthropic's fields.
        "type": "file",
        "size_bytes": row.size,
        "mime_type": mimetypes.guess_type(row.name)[0] or "application/octet-stream",
    }
