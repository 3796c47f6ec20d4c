"""OpenAI's routes for recordings, and the fields of their form."""

import contextlib
from typing import Annotated, Any, Literal

from fastapi import Request
from pydantic import ConfigDict, Field, ValidationError
from starlette.datastructures import FormData
from starlette.responses import Response

from corral.errors import InvalidRequest, SetupError, quote
from corral.gateway.api.audio.output import Format, TranscriptStream, whole_reply
from corral.gateway.audio.recording import check_decoder
from corral.gateway.audio.whisper import SpeechOptions, Task, WhisperFormat
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.transcription import Transcription
from corral.gateway.http.bodies import Body, explain, invalid_field
from corral.gateway.http.forms import file_form, uploaded_file
from corral.gateway.http.routing import Context, new_router

router = new_router("OpenAI")

_MAX_FIELD_BYTES = 2**13
_LISTS = ("timestamp_granularities",)


class AudioRequest(Body):
    """The fields beside the file. A form has only text, from which numbers are read."""

    model_config = ConfigDict(strict=False)
    refused = dict.fromkeys(
        ("include", "keywords", "languages", "known_speaker_names", "known_speaker_references"), ()
    )

    model: str | None = None
    language: str = ""
    prompt: str = ""
    response_format: Format = "json"
    temperature: Annotated[float, Field(ge=0, le=1)] = 0
    stream: bool = False
    timestamp_granularities: list[Literal["segment", "word"]] = []

    def options(self, task: Task) -> SpeechOptions:
        needs_times = self.response_format not in ("json", "text")
        if "word" in self.timestamp_granularities:
            raise invalid_field(
                "timestamp_granularities", "has word, but Corral gives only the times of segments."
            )
        if self.stream and needs_times:
            raise invalid_field(
                "response_format",
                f"is {quote(self.response_format)}, but a stream has only text. Use json or text.",
            )
        return SpeechOptions(task, self.language, self.prompt, self.temperature, needs_times)


def _form_schema() -> dict[str, Any]:
    schema = AudioRequest.model_json_schema()
    schema["properties"]["file"] = {"type": "string", "format": "binary"}
    schema["required"] = ["file"]
    return {"requestBody": {"content": {"multipart/form-data": {"schema": schema}}}}


@router.post("/v1/audio/transcriptions", openapi_extra=_form_schema())
async def transcriptions(request: Request, context: Context) -> Response:
    """Write down what is said in a recording."""
    return await _reply(request, context, "transcribe")


@router.post("/v1/audio/translations", openapi_extra=_form_schema())
async def translations(request: Request, context: Context) -> Response:
    """Write down in English what is said in a recording."""
    return await _reply(request, context, "translate")


async def _reply(request: Request, context: RequestContext, task: Task) -> Response:
    services = context.services
    async with file_form(request, "file and model", _MAX_FIELD_BYTES) as form:
        upload = uploaded_file(form, services.settings.storage.max_file_bytes)
        body = _read_fields(form, context)
        options = body.options(task)
        await context.with_fallbacks(lambda: _check(context, body.model, options))
        try:
            recording = await services.recordings.load(upload.file, context.tenant)
        except InvalidRequest:
            assert context.choice
            context.choice.settle()  # No fallback would take this file.
            raise
    transcription = Transcription(context, body.model, options, recording)
    if body.stream:
        return TranscriptStream(transcription, on_end=recording.close)
    with contextlib.closing(recording):
        await transcription.start()
        while not transcription.is_done:
            await transcription.more()
    return await whole_reply(transcription, task, body.response_format, context.threads)


def _read_fields(form: FormData, context: RequestContext) -> AudioRequest:
    fields: dict[str, Any] = {}
    for key, value in form.multi_items():
        name = key.removesuffix("[]")
        if name in _LISTS:
            fields.setdefault(name, []).append(value)
        elif key != "file" and value != "":  # Clients send a null as an empty field.
            fields[name] = value
    try:
        body = AudioRequest.model_validate(fields)
    except ValidationError as error:
        raise explain(fields, error.errors(include_url=False)) from error
    context.ignore(body.unknown_fields())
    return body


async def _check(context: RequestContext, model: str | None, options: SpeechOptions) -> None:
    """Refuse what can be refused before the file is decoded."""
    pool = await context.pool_to_run(model, "transcription", what="transcription")
    WhisperFormat(pool.name, pool.model, options)
    await context.check_quotas()
    try:
        check_decoder()
    except SetupError as error:
        raise InvalidRequest(str(error), param="file") from None
