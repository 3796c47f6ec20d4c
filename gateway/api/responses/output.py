"""Writes an answer for OpenAI's Responses API, as one response or as a stream of typed events."""

import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from msgspec import Raw

from corral.errors import CorralError
from corral.gateway.api.fields.output import entries, response_usage_body
from corral.gateway.api.responses.items import (
    CustomCallItem,
    Event,
    FunctionCallItem,
    Item,
    MessageItem,
    ReasoningItem,
)
from corral.gateway.api.responses.request import ResponsesRequest, of_model
from corral.gateway.generation.answering import Generation
from corral.gateway.http.replies import encode
from corral.gateway.http.sse import named_event
from corral.gateway.output.delta import Delta
from corral.gateway.output.sections import Section, Sections

_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}

Keep = Callable[[dict[str, Any]], Awaitable[bool]]
"""Stores a finished response, and says whether there was room."""


def new_response(response_id: str, echo: dict[str, Any], *, is_stored: bool) -> dict[str, Any]:
    """Return the fields that a response has from its start."""
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "error": None,
        "incomplete_details": None,
        "store": is_stored,
        **echo,
    }


def status_event(kind: str, response: dict[str, Any], number: int) -> bytes:
    return named_event(f"response.{kind}", sequence_number=number, response=response)


def failure_events(
    response: dict[str, Any], error: CorralError, number: int
) -> tuple[dict[str, Any], bytes]:
    """Return the response as failed, and the two events for that. Clients look for either one."""
    message, code = str(error), _FAILURE_CODES.get(error.status, "server_error")
    failed = response | {"status": "failed", "error": {"code": code, "message": message}}
    event = named_event(
        "error", code=error.code, message=message, param=error.param, sequence_number=number
    )
    return failed, event + status_event("failed", failed, number + 1)


class ResponseWriter:
    """Writes a generation as one response, or as the events that build it."""

    def __init__(
        self,
        generation: Generation,
        body: ResponsesRequest,
        head: dict[str, Any],
        keep: Keep | None = None,
    ) -> None:
        self._origins = body.tool_set.origins
        self._encodes_reasoning = body.encodes_reasoning
        self._generation = generation
        self._keep = keep
        self._head, self._id = head, head["id"]
        self._sections = Sections()
        self._items: list[Item] = []
        self.next_number = 0

    def go_on_after(self, sent: list[Delta], next_number: int) -> None:
        """Take up a stream whose events for these deltas have been written before."""
        for delta in sent:
            deque(self._events(delta), maxlen=0)
        self.next_number = next_number

    async def whole(self) -> dict[str, Any]:
        (answer,) = await self._generation.whole()
        await self._generation.threads().run_unless_small(lambda: list(self._events(answer)))
        return await self._final_response()

    def opening(self) -> bytes:
        response = self.response()
        return self._event("created", response=response) + self._status(response)

    def events(self, delta: Delta) -> bytes:
        return b"".join([self._event(kind, **fields) for kind, fields in self._events(delta)])

    def keep_alive(self) -> bytes:
        # A comment would not do: Codex counts only events.
        return self._status(self.response())

    async def closing(self) -> bytes:
        response = await self._final_response()
        return await self._generation.threads().run_unless_small(lambda: self._status(response))

    def failure(self, error: CorralError) -> bytes:
        return failure_events(self.response() | {"store": False}, error, self.next_number)[1]

    async def _final_response(self) -> dict[str, Any]:
        """Return the final response, after storing it if that was asked for.

        It is stored before the client gets it, so that the client's next request finds it.
        """
        response = self.response()
        if self._keep:
            response["store"] = await self._keep(response)
        return response

    def response(self) -> dict[str, Any]:
        """Return the response object as it stands now."""
        end, usage = self._sections.end, self._generation.usage
        output = [item.body() for item in self._items]
        response = self._head | of_model(self._generation)
        response |= {"status": "in_progress", "output": output}
        response["system_fingerprint"] = self._generation.model.fingerprint
        # Agents give up on an incomplete response, but tell the model of a broken call.
        if end.finish == "length" and not end.is_models_slip:
            response.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        elif end.finish:
            response.update(status="completed", completed_at=int(time.time()))
        if end.finish:
            response["usage"] = response_usage_body(usage)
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
                scored = entries(tokens, self._generation.tokenizer) if tokens else ()
                yield from self._items[-1].grew([Raw(encode(entry)) for entry in scored])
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
        self.next_number += 1
        return named_event(f"response.{kind}", sequence_number=self.next_number - 1, **data)
