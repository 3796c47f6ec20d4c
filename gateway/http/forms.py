"""Reads a request that is a form with one file."""

import contextlib
from collections.abc import AsyncIterator

from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request

from corral.errors import BodyTooLarge, InvalidRequest, StoreUnavailable
from corral.gateway.http.bodies import invalid_field


@contextlib.asynccontextmanager
async def file_form(request: Request, needed: str, max_field_bytes: int) -> AsyncIterator[FormData]:
    """Receive a form. Starlette keeps its file on disk."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequest(f"The body must be multipart/form-data, with {needed}.")
    try:
        form = await request.form(max_files=1, max_fields=16, max_part_size=max_field_bytes)
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid multipart/form-data: {error}.") from error
    except OSError as error:
        raise StoreUnavailable(f"The gateway cannot hold the file: {error.strerror}.") from error
    try:
        yield form
    finally:
        await form.close()


def uploaded_file(form: FormData, limit: int) -> UploadFile:
    """Return the form's `file`. Refuse a form that has none, or one of more than `limit` bytes."""
    upload = form.get("file")
    if not isinstance(upload, UploadFile):
        raise invalid_field("file", "is required, as a whole part with a file name.")
    if (upload.size or 0) > limit:
        raise BodyTooLarge(
            f"file has {upload.size} bytes; the limit is {limit} (--max-file-bytes).", param="file"
        )
    return upload
