"""What OpenAI's chat and text completions share: their fields, and writing their choices."""

import functools
import secrets
import time
from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar

from pydantic import Field

from corral.errors import CorralError
from corral.gateway.api.fields.generation import Budget, GenerationFields, budget
from corral.gateway.api.fields.output import usage_body
from corral.gateway.generation.answering import Generation
from corral.gateway.http.bodies import Body, Int
from corral.gateway.http.errors import openai_error
from corral.gateway.http.replies import encode
from corral.gateway.http.sse import event
from corral.gateway.output.delta import Delta
from corral.settings import Limits


class StreamOptions(Body):
    include_usage: bool = False


class CompletionFields(GenerationFields):
    max_tokens: Budget | None = None
    max_completion_tokens: Budget | None = None
    n: Annotated[Int, Field(ge=1)] = 1
    stream_options: StreamOptions | None = None

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def answer_count(self, limits: Limits) -> int:
        limits.check("max_n", "n", self.n)
        return self.n

    def token_budget(self, *, echo: bool = False) -> int | None:
        """Return the limit on an answer's tokens. Of its two spellings, the newer one counts."""
        if self.max_completion_tokens is not None:
            return budget(self.max_completion_tokens, "max_completion_tokens", echo=echo)
        return budget(self.max_tokens, "max_tokens", echo=echo)


class ChoicesWriter(ABC):
    """Writes a generation as one body or as chunks. A subclass says what a choice looks like."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generation: Generation, *, streams_usage: bool, model: str = "") -> None:
        self._generation = generation
        self._streams_usage = streams_usage
        self._with_logprobs = generation.request.logprobs is not None
        self._secret_models_name = model

    @functools.cached_property
    def _head(self) -> dict[str, Any]:
        """The fields of every chunk. They are made at the first, when the model is settled."""
        model = self._generation.model
        head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": self._secret_models_name or model.name,
        }
        if not self._secret_models_name:
            head["system_fingerprint"] = model.fingerprint
        return head

    @functools.cached_property
    def _chunk(self) -> bytes:
        """All chunks are the same but for their choice, so the rest is encoded once."""
        before = b'data: %b,"choices":[' % encode(self._head)[:-1]
        after = b'],"usage":null}\n\n' if self._streams_usage else b"]}\n\n"
        return before.replace(b"%", b"%%") + b"%b" + after

    @abstractmethod
    def whole_choice(self, answer: Delta) -> dict[str, Any]:
        """Return a whole answer as a choice."""

    @abstractmethod
    def chunk_choices(self, delta: Delta) -> list[bytes]:
        """Return a choice, as JSON, for each chunk that the delta becomes."""

    async def whole(self) -> dict[str, Any]:
        choices = [self.whole_choice(answer) for answer in await self._generation.whole()]
        usage = usage_body(self._generation.usage)
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage}

    def opening(self) -> bytes:
        return b""

    def events(self, delta: Delta) -> bytes:
        events = b""
        for choice in self.chunk_choices(delta):
            events += self._chunk % choice
        return events

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    async def closing(self) -> bytes:
        done = b"data: [DONE]\n\n"
        if not self._streams_usage:
            return done
        usage = usage_body(self._generation.usage)
        return event({**self._head, "choices": [], "usage": usage}) + done

    def failure(self, error: CorralError) -> bytes:
        return event(openai_error(error))
