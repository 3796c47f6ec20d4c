"""What OpenAI's chat and text completions share: their amounts, and the frame of their replies."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field
from starlette.responses import Response

from corral.errors import CorralError
from corral.gateway.api.fields.generation import Budget, GenerationFields, budget
from corral.gateway.generation.run import Run, Usage
from corral.gateway.http.bodies import Body, Int
from corral.gateway.http.replies import encode, json_reply, openai_error
from corral.gateway.http.sse import EventStream, event
from corral.gateway.output.answer import Delta
from corral.settings import Limits


class StreamOptions(Body):
    include_usage: bool = False


class GenerationRequest(GenerationFields):
    max_tokens: Budget | None = None
    max_completion_tokens: Budget | None = None
    n: Annotated[Int, Field(ge=1)] = 1
    stream_options: StreamOptions | None = None

    def amounts(self, limits: Limits, *, echo: bool = False) -> dict[str, Any]:
        """The fields of a `Generation` that say how much."""
        limits.check("max_n", "n", self.n)
        param = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return {"n": self.n, "max_tokens": budget(getattr(self, param), param, echo=echo)}


@dataclass(frozen=True)
class Shape:
    """How one of the two routes writes its choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole_choice: Callable[[Delta], Any]
    chunk_choices: Callable[[Delta], list[bytes]]
    """As JSON."""
    text_choice: bytes
    """A chunk's choice that holds only text, with places for its index and its text as JSON."""


async def reply(request: GenerationRequest, run: Run, shape: Shape) -> Response:
    head = {
        "id": f"{shape.id_prefix}-{secrets.token_hex(12)}",
        "object": shape.chunk_object if request.stream else shape.whole_object,
        "created": int(time.time()),
        "model": run.generation.pool.name,
    }
    if request.stream:
        with_usage = bool(request.stream_options and request.stream_options.include_usage)
        return EventStream(run, _Chunks(run, shape, head, with_usage))
    choices = [shape.whole_choice(answer) for answer in await run.whole()]
    return json_reply({**head, "choices": choices, "usage": usage_body(run.usage)})


def usage_body(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


class _Chunks:
    def __init__(self, run: Run, shape: Shape, head: dict[str, Any], with_usage: bool) -> None:
        self._usage = run.usage if with_usage else None
        self._choices = shape.chunk_choices
        self._head = head
        self._before = b'data: %b,"choices":[' % encode(head)[:-1]
        self._after = b'],"usage":null}\n\n' if with_usage else b"]}\n\n"
        self._text_event = self._before.replace(b"%", b"%%") + shape.text_choice + self._after

    def opening(self) -> bytes:
        return b""

    def events(self, delta: Delta) -> bytes:
        events = b""
        for choice in self._choices(delta):
            events += self._before + choice + self._after
        return events

    def more_text(self, index: int, text: str) -> bytes:
        return self._text_event % (index, encode(text))

    async def closing(self) -> bytes:
        usage = self._usage and event(
            {**self._head, "choices": [], "usage": usage_body(self._usage)}
        )
        return (usage or b"") + b"data: [DONE]\n\n"

    def failure(self, error: CorralError) -> bytes:
        return event(openai_error(error))
