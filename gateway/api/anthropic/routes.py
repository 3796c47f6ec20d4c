"""Anthropic's Messages API."""

import secrets
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Raw
from starlette.responses import Response
from typing_extensions import TypedDict

from corral.errors import CorralError, InvalidRequest
from corral.gateway.api.anthropic.input import MessagesInput
from corral.gateway.api.fields.constraints import FlatFormat
from corral.gateway.api.fields.generation import Budget, GenerationFields, budget
from corral.gateway.api.fields.inputs import Many
from corral.gateway.constraints.parts import Part
from corral.gateway.generation.inputs import ToolChoice, plan_turn
from corral.gateway.generation.run import Run
from corral.gateway.http.bodies import Body
from corral.gateway.http.replies import anthropic_error, json_reply
from corral.gateway.http.routing import Current, new_router
from corral.gateway.http.sse import EventStream, EventWriter, named_event
from corral.gateway.output.answer import Delta
from corral.gateway.output.sections import Change, Section, Sections

router = new_router("Anthropic")

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def to_choice(self) -> ToolChoice:
        if (self.type == "tool") != (self.name is not None):
            raise InvalidRequest(
                'tool_choice.name and the type "tool" go together.', param="tool_choice"
            )
        if self.type == "tool":
            return ToolChoice("required", (self.name or "",), parallel=False)
        mode = "required" if self.type == "any" else self.type
        return ToolChoice(mode, parallel=not self.disable_parallel_tool_use)


class MessagesRequest(MessagesInput, GenerationFields):
    refused = {**GenerationFields.refused, **MessagesInput.refused}

    max_tokens: Budget | None = None
    stop_sequences: Many[str] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    output_format: FlatFormat | None = None

    def stop_strings(self) -> list[str]:
        return super().stop_strings() + self.stop_sequences

    def formats(self) -> Iterator[Part]:
        if self.output_config.format:
            yield from self.output_config.format.parts("output_config.format")
        if self.output_format:
            yield from self.output_format.parts("output_format")


class MessageTokens(TypedDict):
    input_tokens: int


@router.post("/v1/messages")
async def create_message(body: MessagesRequest, exchange: Current) -> Response:
    pool, limits = exchange.pool(body.model, kind="generation"), exchange.limits
    limits.check("max_stop_strings", "stop_sequences", len(body.stop_sequences), "strings")
    settings = body.settings(pool, limits, pool.model.stop_strings)
    settings["max_tokens"] = budget(body.max_tokens, "max_tokens")
    choice, constraint = body.tool_choice.to_choice(), body.constraint(limits, *body.formats())
    generation = await plan_turn(exchange, body.conversation(), choice, constraint, **settings)
    run = await exchange.start(generation)
    writer = _Writer(run, body.stop_strings())
    return EventStream(run, writer) if body.stream else json_reply(await writer.whole())


@router.post("/v1/messages/count_tokens", tags=["Counting"])
async def count_tokens(body: MessagesInput, exchange: Current) -> MessageTokens:
    ids = await exchange.chat_ids(exchange.pool(body.model), body.conversation())
    return MessageTokens(input_tokens=len(ids))


class _Writer(EventWriter):
    def __init__(self, run: Run, stop_sequences: list[str]) -> None:
        self._run = run
        self._stop_sequences = stop_sequences
        self._sections = Sections()

    async def whole(self) -> dict[str, Any]:
        changes = self._sections.feed(*await self._run.whole())
        return self._message([_block(section) for what, section in changes if what == "closed"])

    def opening(self) -> bytes:
        return named_event("message_start", message=self._message([]))

    def events(self, delta: Delta) -> bytes:
        return b"".join(map(_event, self._sections.feed(delta)))

    async def closing(self) -> bytes:
        last = named_event("message_delta", delta=self._ending(), usage=self._usage())
        return last + named_event("message_stop")

    def failure(self, error: CorralError) -> bytes:
        return named_event("error", **anthropic_error(error))

    def _message(self, content: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self._run.generation.pool.name,
            "content": content,
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> dict[str, Any]:
        end = self._sections.end
        # A named template's own stop string only ends the turn.
        if end.finish == "stop" and end.stop_string in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_string}
        return {"stop_reason": end.finish and _STOP_REASONS[end.finish], "stop_sequence": None}

    def _usage(self) -> dict[str, Any]:
        """Clients add `cache_read_input_tokens` to `input_tokens`, here the whole prompt."""
        usage = self._run.usage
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
        arguments = Raw(section.text or "{}")
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if section.kind == "reasoning":
        return {"type": "thinking", "thinking": section.text, "signature": ""}
    return {"type": "text", "text": section.text}
