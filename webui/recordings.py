"""Turns a recording that is attached in the chat into its transcript."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator
from typing import IO, Any

import aiohttp
from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from corral.client.gateway import takes_requests
from corral.errors import CorralError, InvalidRequest, StoreUnavailable
from corral.webui.routing import frame_stream, new_router
from corral.webui.visitor import Asker, Visitor

router = new_router()


@router.post("/speech-model")
async def speech_model(visitor: Asker, name: str) -> str:
    """Return the model that is to transcribe a file."""
    for model in (await visitor.get("/status"))["models"]:
        if model["kind"] == "transcription" and takes_requests(model):
            return str(model["id"])
    raise InvalidRequest(
        f"{name} is a recording, and no model that you may use can transcribe it. "
        "Ask for a speech model, such as Whisper, to be served."
    )


@router.post("/transcript")
async def transcript(request: Request, visitor: Asker, name: str, model: str) -> Response:
    """Transcribe the file that is the body. It waits on disk, because it may be large."""
    try:
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile())
            async for part in request.stream():
                await asyncio.to_thread(file.write, part)
            file.seek(0)
            on_failure.pop_all()
    except ClientDisconnect:
        return Response()
    except OSError as error:
        raise StoreUnavailable(f"The server cannot hold {name}: {error.strerror}.") from error
    return frame_stream(_frames(visitor, name, model, file))


async def _frames(
    visitor: Visitor, name: str, model: str, file: IO[bytes]
) -> AsyncIterator[dict[str, Any]]:
    """Yield an empty frame for each segment, so that no proxy gives up, and then the result."""
    form = aiohttp.FormData({"model": model, "stream": "true"})
    form.add_field("file", file, filename="recording")
    events = visitor.gateway.stream("/v1/audio/transcriptions", form, headers=visitor.credentials)
    text, problem = "", f"No speech was found in {name}."
    try:
        async with contextlib.aclosing(events):
            async for event in events:
                text = event.get("text", "")
                yield {}
    except CorralError as error:
        problem = visitor.explain(error)
        if error.param == "file" and problem.startswith("file "):
            problem = name + problem.removeprefix("file")
    finally:
        file.close()
    yield {"end": True, "text": text} if text else {"end": True, "error": problem}
