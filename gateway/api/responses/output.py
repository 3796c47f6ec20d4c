"""Writes an answer for OpenAI's Responses API, as one response or as a stream of typed events."""

import itertools
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from msgspec import Raw

from corral.errors import CorralError
from corral.gateway.api.fields.logprobs import entries
from corral.gateway.api.responses.store import item_id
from corral.gateway.generation.run import Generation
from corral.gateway.http.replies import encode
from corral.gateway.http.sse import named_event
from corral.gateway.output.delta import Delta
from corral.gateway.output.sections import Change, Section, Sections

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_STATUSES = {"open": "in_progress", "whole": "completed", "cut": "incomplete"}

Keep = Callable[[dict[str, Any]], Awaitable[bool]]
"""Stores a finished response, and says whether there was room."""


class ResponseWriter:
    """Writes a generation as one response, or as the events that build it."""

    def __init__(self, generation: Generation, echo: dict[str, Any], keep: Keep | None) -> None:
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
        self._logprobs: list[Raw] = []
        """Encoded, because the last events repeat them all."""
        self._logprobs_sent = 0
        self._numbers = itertools.count()

    async def whole(self) -> dict[str, Any]:
        (answer,) = await self._generation.whole()
        await self._generation.threads().run_unless_small(lambda: list(self._changes(answer)))
        return await self._final_response()

    def opening(self) -> bytes:
        response = self._response()
        return self._event("created", response=response) + self._status(response)

    def events(self, delta: Delta) -> bytes:
        return b"".join(
            [event for change in self._changes(delta) for event in self._events(change)]
        )

    async def closing(self) -> bytes:
        response = await self._final_response()
        return await self._generation.threads().run_unless_small(lambda: self._status(response))

    def failure(self, error: CorralError) -> bytes:
        """Return an `error` event and a `response.failed` event. Clients look for either one."""
        message, number = str(error), next(self._numbers)
        code = "invalid_prompt" if error.status == 400 else "server_error"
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
        output, finish, usage = (
            self._sections.all,
            self._sections.end.finish,
            self._generation.usage,
        )
        response = self._head | {"status": "in_progress", "output": list(map(self._item, output))}
        if finish == "length":
            response.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        elif finish:
            response.update(status="completed", completed_at=int(time.time()))
        if finish:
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

    def _changes(self, delta: Delta) -> Iterator[Change]:
        self._logprobs += (Raw(encode(entry)) for entry in entries(delta.tokens, self._tokenizer))
        return self._sections.feed(delta)

    def _events(self, change: Change) -> Iterator[bytes]:
        what, section = change
        stream, index = _STREAMS[section.kind], section.index
        place: dict[str, Any] = {"item_id": self._item_id(section), "output_index": index}
        if not section.call:
            place["content_index"] = 0
        if what == "opened":
            yield self._event("output_item.added", output_index=index, item=self._item(section))
            if not section.call:
                yield self._event("content_part.added", **place, part=self._part(section))
        elif what == "grew":
            if section.kind == "text":
                place["logprobs"] = self._logprobs[self._logprobs_sent :]
                self._logprobs_sent = len(self._logprobs)
            yield self._event(f"{stream}.delta", **place, delta=section.pieces[-1])
        else:
            if section.call:
                name, arguments = section.call.name, section.text
                yield self._event(f"{stream}.done", **place, name=name, arguments=arguments)
            else:
                part = self._part(section)
                whole = {key: part[key] for key in ("text", "logprobs") if key in part}
                yield self._event(f"{stream}.done", **place, **whole)
                yield self._event("content_part.done", **place, part=part)
            yield self._event("output_item.done", output_index=index, item=self._item(section))

    def _event(self, kind: str, **data: Any) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **data)

    def _item_id(self, section: Section) -> str:
        return item_id(_ID_PREFIXES[section.kind], self._id, section.index)

    def _item(self, section: Section) -> dict[str, Any]:
        item = {"id": self._item_id(section), "status": _STATUSES[section.state]}
        if call := section.call:
            named = {"call_id": call.id, "name": call.name}
            return {"type": "function_call", **item, **named, "arguments": section.text}
        content = [self._part(section)] if section.pieces else []
        if section.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _part(self, section: Section) -> dict[str, Any]:
        part = {"type": _STREAMS[section.kind], "text": section.text}
        if section.kind == "reasoning":
            return part
        return {**part, "annotations": [], "logprobs": self._logprobs if section.pieces else []}
