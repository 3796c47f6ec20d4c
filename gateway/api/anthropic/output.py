"""The output of Anthropic's Messages API."""

import secrets
from typing import Any

from msgspec import Raw
from pydantic_core import from_json

from corral.errors import CorralError
from corral.gateway.generation.run import Generation
from corral.gateway.http.errors import anthropic_error
from corral.gateway.http.sse import named_event
from corral.gateway.output.delta import Delta
from corral.gateway.output.sections import Change, Section, Sections
from corral.gateway.output.stream import Usage

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter:
    """Writes a generation as one message, or as the events that build it."""

    def __init__(self, generation: Generation, stop_sequences: list[str]) -> None:
        self._generation = generation
        self._stop_sequences = stop_sequences
        self._sections = Sections()

    async def whole(self) -> dict[str, Any]:
        changes = self._sections.feed(*await self._generation.whole())
        blocks = [_block(section) for what, section in changes if what == "closed"]
        return self._message(blocks, self._generation.usage)

    def opening(self) -> bytes:
        prompt_only = Usage(self._generation.usage.prompt_tokens)
        return named_event("message_start", message=self._message([], prompt_only))

    def events(self, delta: Delta) -> bytes:
        return b"".join(map(_event, self._sections.feed(delta)))

    async def closing(self) -> bytes:
        last = named_event(
            "message_delta", delta=self._ending(), usage=_usage(self._generation.usage)
        )
        return last + named_event("message_stop")

    def failure(self, error: CorralError) -> bytes:
        return named_event("error", **anthropic_error(error))

    def _message(self, content: list[dict[str, Any]], usage: Usage) -> dict[str, Any]:
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self._generation.request.pool.name,
            "content": content,
            **self._ending(),
            "usage": _usage(usage),
        }

    def _ending(self) -> dict[str, Any]:
        end = self._sections.end
        # A named template's own stop string only ends the turn.
        if end.finish == "stop" and end.stop_string in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_string}
        return {"stop_reason": end.finish and _STOP_REASONS[end.finish], "stop_sequence": None}


def _usage(usage: Usage) -> dict[str, Any]:
    # Clients add `cache_read_input_tokens` to `input_tokens`, which here is the whole prompt.
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _event(change: Change) -> bytes:
    what, section = change
    if what == "opened":
        return named_event(
            "content_block_start", index=section.index, content_block=_block(section)
        )
    if what == "closed":
        return named_event("content_block_stop", index=section.index)
    kind, field = _DELTAS[section.kind]
    delta = {"type": kind, field: section.pieces[-1]}
    return named_event("content_block_delta", index=section.index, delta=delta)


def _block(section: Section) -> dict[str, Any]:
    if call := section.call:
        # As the model wrote it, so that no number loses a digit.
        arguments = (
            _whole_part(section.text) if section.state == "cut" else Raw(section.text or "{}")
        )
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if section.kind == "reasoning":
        return {"type": "thinking", "thinking": section.text, "signature": ""}
    return {"type": "text", "text": section.text}


def _whole_part(arguments: str) -> Any:
    """Return the values that are whole in a cut call, as Anthropic's client does with a stream."""
    try:
        return from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
