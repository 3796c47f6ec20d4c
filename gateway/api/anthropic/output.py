"""The output of Anthropic's Messages API."""

import secrets
from typing import Any

from msgspec import Raw
from pydantic_core import from_json

from corral.errors import CorralError
from corral.gateway.api.fields.encoded_reasoning import encode_reasoning
from corral.gateway.generation.answering import Generation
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

    def __init__(
        self, generation: Generation, stop_sequences: list[str], *, omits_thinking: bool
    ) -> None:
        self._omits_thinking = omits_thinking
        self._generation = generation
        self._stop_sequences = stop_sequences
        self._sections = Sections()
        self._is_open = False

    async def whole(self) -> dict[str, Any]:
        changes = self._sections.feed(*await self._generation.whole())
        blocks = [self._block(section) for what, section, _ in changes if what == "closed"]
        return self._message(blocks, self._generation.usage)

    def opening(self) -> bytes:
        """Return the first event, once. It names the model, so it waits while that may change."""
        if self._is_open or self._generation.may_change_model:
            return b""
        self._is_open = True
        prompt_only = Usage(self._generation.usage.prompt_tokens)
        return named_event("message_start", message=self._message([], prompt_only))

    def events(self, delta: Delta) -> bytes:
        return self.opening() + b"".join(map(self._events, self._sections.feed(delta)))

    def keep_alive(self) -> bytes:
        return named_event("ping")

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
            "model": self._generation.model.name,
            "system_fingerprint": self._generation.model.fingerprint,
            "content": content,
            **self._ending(),
            "usage": _usage(usage),
        }

    def _ending(self) -> dict[str, Any]:
        end = self._sections.end
        # A named template's own stop string only ends the turn.
        if end.finish == "stop" and end.stop_string in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_string}
        reason = end.finish and _STOP_REASONS[end.finish]
        if end.finish == "length" and self._has_filled_the_context():
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _has_filled_the_context(self) -> bool:
        """Return whether the context ran out before `max_tokens` did."""
        request, usage = self._generation.request, self._generation.usage
        is_full = usage.total_tokens >= self._generation.model.context_length
        return is_full and usage.completion_tokens != request.max_tokens

    def _events(self, change: Change) -> bytes:
        what, section, _ = change
        index = section.index
        is_omitted = self._omits_thinking and section.kind == "reasoning"
        if what == "opened":
            return named_event(
                "content_block_start", index=index, content_block=self._block(section)
            )
        if what == "grew":
            kind, field = _DELTAS[section.kind]
            return b"" if is_omitted else _delta(index, {"type": kind, field: section.pieces[-1]})
        stop = named_event("content_block_stop", index=index)
        if is_omitted:
            signature = encode_reasoning(section.text)
            return _delta(index, {"type": "signature_delta", "signature": signature}) + stop
        return stop

    def _block(self, section: Section) -> dict[str, Any]:
        text = section.text
        if call := section.call:
            # As the model wrote it, so that no number loses a digit.
            arguments = _whole_part(text) if section.state == "cut" else Raw(text or "{}")
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
        if section.kind == "text":
            return {"type": "text", "text": text}
        if self._omits_thinking:
            signature = encode_reasoning(text) if text else ""
            return {"type": "thinking", "thinking": "", "signature": signature}
        return {"type": "thinking", "thinking": text, "signature": ""}


def _usage(usage: Usage) -> dict[str, Any]:
    # Clients add `cache_read_input_tokens` to `input_tokens`, which here is the whole prompt.
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _delta(index: int, delta: dict[str, str]) -> bytes:
    return named_event("content_block_delta", index=index, delta=delta)


def _whole_part(arguments: str) -> Any:
    """Return the values that are whole in a cut call, as Anthropic's client does with a stream."""
    try:
        return from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
