"""Writes a transcript in each of OpenAI's formats, or as a stream of events."""

import asyncio
import html
from collections.abc import Callable
from typing import Any, Literal

from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from corral.gateway.audio.whisper import Segment, Task
from corral.gateway.generation.transcription import Transcription
from corral.gateway.http.errors import openai_error
from corral.gateway.http.middleware import context_of
from corral.gateway.http.replies import json_reply, sized_reply
from corral.gateway.http.sse import STREAM_HEADERS, event
from corral.runtime.threads import Threads

Format = Literal["json", "text", "srt", "vtt", "verbose_json"]

# About what one takes as JSON.
_SEGMENT_BYTES = 400


async def whole_reply(
    transcription: Transcription, task: Task, form: Format, threads: Threads
) -> Response:
    segments = transcription.segments
    threads = threads.for_size(len(segments) * _SEGMENT_BYTES)
    if form == "json":
        return json_reply({"text": transcription.text, "usage": _usage(transcription)})
    if form == "text":
        return PlainTextResponse(f"{transcription.text}\n")
    if form == "verbose_json":
        reply = {
            "task": task,
            "language": transcription.language,
            "duration": transcription.seconds,
            "text": transcription.text,
            "segments": iter(segments),
            "usage": {"type": "duration", "seconds": transcription.seconds},
        }
        return sized_reply(reply, threads)
    write = to_srt if form == "srt" else to_vtt
    return PlainTextResponse(await threads.run_unless_small(lambda: write(segments)))


def to_srt(segments: list[Segment]) -> str:
    cues = []
    for number, segment in enumerate(segments, 1):
        # SubRip has no escapes, and an arrow would be read as the times of another cue.
        text = _one_line(segment).replace("-->", "→")
        cues.append(f"{number}\n{_times(segment, ',')}\n{text}\n\n")
    return "".join(cues)


def to_vtt(segments: list[Segment]) -> str:
    cues = ["WEBVTT\n\n"]
    for segment in segments:
        text = html.escape(_one_line(segment), quote=False)
        cues.append(f"{_times(segment, '.')}\n{text}\n\n")
    return "".join(cues)


def _one_line(segment: Segment) -> str:
    return " ".join(segment.text.split())


def _times(segment: Segment, point: str) -> str:
    return f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}"


def _clock(time: float, point: str) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{point}{milliseconds:03}"


def _usage(transcription: Transcription) -> dict[str, Any]:
    usage, audio_tokens = transcription.usage, transcription.audio_tokens
    details = {"audio_tokens": audio_tokens, "text_tokens": usage.prompt_tokens - audio_tokens}
    return {
        "type": "tokens",
        "input_tokens": usage.prompt_tokens,
        "input_token_details": details,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
    }


class TranscriptStream(Response):
    """A streamed transcript, with an event for each segment.

    As in a chat, its headers wait for a worker, but no longer than the stream may be silent.
    """

    def __init__(self, transcription: Transcription, on_end: Callable[[], None]) -> None:
        self._transcription = transcription
        self._on_end = on_end
        self._writing = asyncio.Lock()
        self._is_open = False
        self.status_code, self.background = 200, None
        self.init_headers(STREAM_HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = context_of(scope)
        seconds = context.services.settings.keep_alive_seconds
        keeper = asyncio.create_task(self._keep_alive(send, seconds))
        try:
            ending = await self._stream(send)
        except Exception as error:
            if not self._is_open:
                raise
            ending = event(openai_error(context.fail(error)))
        finally:
            keeper.cancel()
            self._on_end()
        await send({"type": "http.response.body", "body": ending})

    async def _stream(self, send: Send) -> bytes:
        """Send the deltas, and return the events that end the stream."""
        transcription = self._transcription
        await transcription.start()
        await self._write(send, b"")
        spaces = ""
        while not transcription.is_done:
            for segment in await transcription.more():
                # The deltas add up to the text, which has no space at either end.
                text = spaces + segment.text if segment.id else segment.text.lstrip()
                delta = text.rstrip()
                spaces = text[len(delta) :]
                await self._write(send, event({"type": "transcript.text.delta", "delta": delta}))
        done = {"type": "transcript.text.done", "text": transcription.text}
        return event(done | {"usage": _usage(transcription)}) + b"data: [DONE]\n\n"

    async def _keep_alive(self, send: Send, seconds: float) -> None:
        while seconds:
            await asyncio.sleep(seconds)
            await self._write(send, b": keep-alive\n\n")

    async def _write(self, send: Send, body: bytes) -> None:
        async with self._writing:
            if not self._is_open:
                self._is_open = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                )
            await send({"type": "http.response.body", "body": body, "more_body": True})
