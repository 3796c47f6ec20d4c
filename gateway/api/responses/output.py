"""Writes an answer for OpenAI's Responses API, as one response or as a stream of typed events."""

import itertools
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from msgspec import Raw

from corral.errors import CorralError
from corral.gateway.api.fields.logprobs import entries
from corral.gateway.api.responses.items import (
    CustomCallItem,
    Event,
    FunctionCallItem,
    Item,
    MessageItem,
    ReasoningItem,
)
from corral.gateway.api.responses.tools import Origin
from corral.gateway.generation.run import Generation
from corral.gateway.http.replies import encode
from corral.gateway.http.sse import named_event
from corral.gateway.output.delta import Delta
from corral.gateway.output.sections import Section, Sections

_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}

Keep = Callable[[dict[str, Any]], Awaitable[bool]]
"""Stores a finished response, and says whether there was room."""


class ResponseWriter:
    """Writes a generation as one response, or as the events that build it."""

    def __init__(
        self,
        generation: Generation,
        echo: dict[str, Any],
        origins: dict[str, Origin],
        keep: Keep | None,
        *,
        encodes_reasoning: bool,
    ) -> None:
        self._origins = origins
        self._encodes_reasoning = encodes_reasoning
        self._generation = generation
        self._keep = keep
        self._tokenizer = generation.request.pool.model.tokenizer
        self._id = f"resp_{secrets.token_hex(16)}"
        self._head = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "error": None,
            "incomplete_details": None,
            "store": keep is not None,
            **echo,
        }
        self._sections = Sections()
        self._items: list[Item] = []
        self._numbers = itertools.count()

    async def whole(self) -> dict[str, Any]:
        (answer,) = await self._generation.whole()
        await self._generation.threads().run_unless_small(lambda: list(self._events(answer)))
        return await self._final_response()

    def opening(self) -> bytes:
        response = self._response()
        return self._event("created", response=response) + self._status(response)

    def events(self, delta: Delta) -> bytes:
        return b"".join([self._event(kind, **fields) for kind, fields in self._events(delta)])

    def keep_alive(self) -> bytes:
        # A comment would not do: Codex counts only events.
        return self._status(self._response())

    async def closing(self) -> bytes:
        response = await self._final_response()
        return await self._generation.threads().run_unless_small(lambda: self._status(response))

    def failure(self, error: CorralError) -> bytes:
        """Return an `error` event and a `response.failed` event. Clients look for either one."""
        message, number = str(error), next(self._numbers)
        code = _FAILURE_CODES.get(error.status, "server_error")
        failed = {"status": "failed", "store": False, "error": {"code": code, "message": message}}
        return named_event(
            "error", code=error.code, message=message, param=error.param, sequence_number=number
        ) + self._status(self._response() | failed)

    async def _final_response(self) -> dict[str, Any]:
        """Return the final response, after storing it if that was asked for.

        It is stored before the client gets it, so that the client's next request finds it.
        """
        response = self._response()
        if self._keep:
            response["store"] = await self._keep(response)
        return response

    def _response(self) -> dict[str, Any]:
        """Return the response object as it stands now."""
        end, usage = self._sections.end, self._generation.usage
        output = [item.body() for item in self._items]
        response = self._head | {"status": "in_progress", "output": output}
        # Agents give up on an incomplete response, but tell the model of a broken call.
        if end.finish == "length" and not end.is_models_slip:
            response.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        elif end.finish:
            response.update(status="completed", completed_at=int(time.time()))
        if end.finish:
            response["usage"] = {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            }
        return response

    def _status(self, response: dict[str, Any]) -> bytes:
        return self._event(response["status"], response=response)

    def _events(self, delta: Delta) -> Iterator[Event]:
        """Bring the items up to date, and yield the events of that. Encode each before the next."""
        for what, section, tokens in self._sections.feed(delta):
            if what == "opened":
                self._items.append(self._new_item(section))
                yield from self._items[-1].opened()
            elif what == "grew":
                logprobs = [Raw(encode(entry)) for entry in entries(tokens, self._tokenizer)]
                yield from self._items[-1].grew(logprobs)
            else:
                yield from self._items[-1].closed()

    def _new_item(self, section: Section) -> Item:
        if section.call:
            origin = self._origins[section.call.name]
            kind = CustomCallItem if origin.is_custom else FunctionCallItem
            return kind(self._id, section, origin)
        if section.kind == "reasoning":
            return ReasoningItem(self._id, section, is_encoded=self._encodes_reasoning)
        return MessageItem(self._id, section)

    def _event(self, kind: str, **data: Any) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **data)
