"""The input of OpenAI's Responses API."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal, TypeVar

from corral.gateway.api.fields.content import ContentPart, read_content, read_text
from corral.gateway.api.fields.conversation import (
    CHAT_ENDINGS,
    ThinkingBudget,
    arguments_text,
)
from corral.gateway.api.fields.encoded_reasoning import decode_reasoning
from corral.gateway.api.fields.generation import Budget, budget
from corral.gateway.api.responses.store import ResponseStore
from corral.gateway.api.responses.tools import (
    ResponsesTool,
    ToolSet,
    custom_arguments,
    function_name,
)
from corral.gateway.fleet.hosted import Hosted
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.truncation import messages_to_drop
from corral.gateway.http.bodies import Body, Refused, invalid_field
from corral.gateway.http.replies import encode
from corral.gateway.prompt.conversation import Conversation, Message, Thinking, ToolCall

T = TypeVar("T")


class ReasoningPart(Body):
    type: str = ""
    text: str


class InputItem(Body):
    """A message, a call, a call's output, reasoning or a reference to a stored item.

    `type` says which fields apply.
    """

    refused = {"tool_calls": ([],)}

    type: Literal[
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "reasoning",
        "item_reference",
    ] = "message"
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str = ""
    input: str | None = None
    output: str | list[ContentPart] | None = None
    summary: list[ReasoningPart] = []
    encrypted_content: str = ""

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        yield from super().unknown_fields(prefix)
        if self.encrypted_content and decode_reasoning(self.encrypted_content) is None:
            yield f"{prefix}encrypted_content"

    @classmethod
    def from_stored(cls, item: dict[str, Any]) -> "InputItem":
        """Read a stored item. The first release kept any value in the fields that it ignored."""
        later_fields = ("namespace", "input", "encrypted_content")
        return cls.model_validate(
            {k: v for k, v in item.items() if k not in later_fields or isinstance(v, str)}
        )

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    def to_message(self, param: str) -> Message:
        def need(value: T | None, field: str) -> T:
            if value is None:
                raise invalid_field(f"{param}.{field}", "is required.")
            return value

        match self.type:
            case "message":
                content, role = need(self.content, "content"), need(self.role, "role")
                return Message(role, read_content(content, role, f"{param}.content"))
            case "function_call" | "custom_tool_call":
                call = ToolCall(
                    need(self.call_id, "call_id"),
                    function_name(self.namespace, need(self.name, "name")),
                    arguments_text(self.arguments)
                    if self.type == "function_call"
                    else custom_arguments(need(self.input, "input")),
                )
                return Message("assistant", "", (call,))
            case "function_call_output" | "custom_tool_call_output":
                output = read_content(need(self.output, "output"), "tool", f"{param}.output")
                return Message("tool", output, call_id=need(self.call_id, "call_id"))
            case _:
                thoughts = read_text(self.content or "", f"{param}.content")
                summary = "\n".join(part.text for part in self.summary)
                reasoning = thoughts or decode_reasoning(self.encrypted_content) or summary
                return Message("assistant", "", reasoning=reasoning)


class ReasoningOptions(Body):
    effort: str | None = None


class ResponsesInput(Body):
    """The fields of a Responses request that make up the prompt."""

    refused: ClassVar[Refused] = {
        **CHAT_ENDINGS,
        "system": ("",),
        "context_management": ([],),
        "conversation": (),
        "prompt": (),
    }

    model: str | None = None
    input: str | list[InputItem] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[ResponsesTool] = []
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: Budget | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking_token_budget: ThinkingBudget | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @functools.cached_property
    def tool_set(self) -> ToolSet:
        return ToolSet(self.tools)

    async def items(self, context: RequestContext, store: ResponseStore) -> dict[str, InputItem]:
        """Return all items of the conversation, with stored ones fetched.

        Each is keyed by its place in the request, such as `input[2]`, for error messages.
        """
        owner, earlier = context.owner, {}
        if self.previous_response_id is not None:
            record = await store.get(owner, self.previous_response_id, "previous_response_id")
            if record.response.get("status") in ("queued", "in_progress"):
                raise invalid_field(
                    "previous_response_id", "names a response that has not ended yet."
                )
            for index, stored in enumerate(record.input + record.response["output"]):
                earlier[f"previous_response_id[{index}]"] = stored
        if isinstance(self.input, str):
            given = {"input": InputItem(role="user", content=self.input)}
        else:
            given = {f"input[{index}]": item for index, item in enumerate(self.input)}
        context.limits.check("max_inputs", "input", len(earlier) + len(given), "items")
        references = {param: item.id or "" for param, item in given.items() if item.is_reference}
        recalled = earlier | await store.get_items(owner, references)
        for param, stored in recalled.items():
            context.size += len(encode(stored))
            field = "previous_response_id" if param in earlier else "input"
            context.limits.check("max_body_bytes", field, context.size, "bytes or more")
        read = await context.threads.run_unless_small(
            lambda: {param: InputItem.from_stored(item) for param, item in recalled.items()},
        )
        return {param: read.get(param) or given[param] for param in (*earlier, *given)}

    async def conversation(
        self, context: RequestContext, pool: Pool | Hosted, items: dict[str, InputItem]
    ) -> Conversation:
        """Return the conversation of the items, or with `truncation` of those that fit."""
        whole = await context.threads.run_unless_small(lambda: self._conversation(items))
        if self.truncation == "disabled":
            return whole
        if isinstance(pool, Hosted):  # It gets the whole, and refuses that if it is too long.
            context.ignore(["truncation"])
            return whole
        params, given = list(items), list(items.values())

        def of_items(kept: Iterable[int]) -> Conversation:
            return self._conversation({params[index]: given[index] for index in kept})

        messages = await context.threads.run_unless_small(
            lambda: [item.to_message(param) for param, item in items.items()]
        )
        max_tokens = budget(self.max_output_tokens, "max_output_tokens")
        dropped = await messages_to_drop(context, pool, messages, of_items, max_tokens)
        context.ignore(params[index] for index in sorted(dropped))
        kept = [index for index in range(len(given)) if index not in dropped]
        return await context.threads.run_unless_small(lambda: of_items(kept))

    def _conversation(self, items: dict[str, InputItem]) -> Conversation:
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += _turns(items)
        if not messages:
            raise invalid_field("input", "is empty; it needs text or at least one item.")
        effort, bound = self.reasoning.effort, self.thinking_token_budget
        return Conversation(
            tuple(messages),
            self.tool_set.functions,
            template_kwargs=self.chat_template_kwargs,
            thinking=Thinking.from_effort("reasoning.effort", effort, bound),
        )


def _turns(items: dict[str, InputItem]) -> list[Message]:
    """Return the items as messages, and merge those that belong to one assistant turn.

    Such a turn comes as several items: its reasoning, its text and each call.
    """
    turns: list[list[Message]] = []
    has_text = has_calls = False
    for param, item in items.items():
        message = item.to_message(param)
        if item.type == "reasoning" and not message.reasoning:
            continue  # Another server's reasoning, which has only encrypted_content.
        is_same_speaker = turns and turns[-1][0].role == message.role == "assistant"
        if not (is_same_speaker and (message.calls or has_calls or not has_text)):
            turns.append([])
            has_text = has_calls = False
        turns[-1].append(message)
        has_text |= bool(message.content)
        has_calls |= bool(message.calls)
    return [turn[0] if len(turn) == 1 else _merged(turn) for turn in turns]


def _merged(turn: list[Message]) -> Message:
    return Message(
        "assistant",
        "\n".join(message.text for message in turn if message.content),
        tuple(call for message in turn for call in message.calls),
        reasoning="\n".join(message.reasoning for message in turn if message.reasoning) or None,
    )
