"""The input of Anthropic's Messages API."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from corral.errors import InvalidRequest
from corral.gateway.api.fields.constraints import FlatFormat
from corral.gateway.api.fields.conversation import (
    CHAT_ENDINGS,
    ContentPart,
    ThinkingBudget,
    arguments_text,
    join_parts,
)
from corral.gateway.http.bodies import Body, Refused
from corral.gateway.prompt.conversation import Conversation, Message, Thinking, Tool, ToolCall

_NEEDS = {
    "text": ("text",),
    "thinking": ("thinking",),
    "redacted_thinking": (),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
}


class Block(Body):
    """A content block of a message. `type` says which fields apply."""

    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: str | list[ContentPart] = ""
    is_error: bool = False

    def check(self, role: str, param: str) -> None:
        """Refuse a block that lacks a required field, or that a message of `role` cannot hold."""
        for field in set(_NEEDS[self.type]) - self.model_fields_set:
            raise InvalidRequest(f"{param}.{field} is required.", param=f"{param}.{field}")
        if self.type != "text" and role != ("user" if self.type == "tool_result" else "assistant"):
            raise InvalidRequest(
                f"{param} is a {self.type} block, which no {role} message takes.", param=param
            )

    def result(self, param: str) -> Message:
        """Return a `tool_result` block as a tool message."""
        text = join_parts(self.content, f"{param}.content")
        # Chat templates have no place for the flag, and the model must not miss it.
        return Message(
            "tool", f"Error: {text}" if self.is_error else text, call_id=self.tool_use_id
        )


class AnthropicMessage(Body):
    refused = {"tool_calls": ([],)}

    role: Literal["user", "assistant", "system"]
    content: str | list[Block]

    def to_messages(self, param: str) -> Iterator[Message]:
        """Yield a message for each tool result, and then one for all other blocks."""
        if isinstance(self.content, str):
            yield Message(self.role, self.content)
            return
        for index, block in enumerate(self.content):
            block.check(self.role, f"{param}.content[{index}]")
            if block.type == "tool_result":
                yield block.result(f"{param}.content[{index}]")
        if rest := [block for block in self.content if block.type != "tool_result"]:
            yield Message(
                self.role,
                "\n".join(block.text for block in rest if block.type == "text"),
                tuple(
                    ToolCall(b.id, b.name, arguments_text(b.input))
                    for b in rest
                    if b.type == "tool_use"
                ),
                reasoning="\n".join(b.thinking for b in rest if b.type == "thinking") or None,
            )
        elif not self.content:
            yield Message(self.role, "")


class AnthropicTool(Body):
    refused = {"parameters": ()}

    type: Literal["custom"] = "custom"
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: ThinkingBudget | None = None


class OutputConfig(Body):
    effort: str | None = None
    format: FlatFormat | None = None


class MessagesInput(Body):
    """The fields of a Messages request that make up the prompt."""

    refused: ClassVar[Refused] = {
        **CHAT_ENDINGS,
        "container": (),
        "instructions": ("",),
        "mcp_servers": ([],),
    }

    model: str | None = None
    messages: Annotated[list[AnthropicMessage], Field(min_length=1)]
    system: str | list[ContentPart] = ""
    tools: list[AnthropicTool] = []
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = {}

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        yield from super().unknown_fields(prefix)
        if self._has_billing_line():
            yield "system.x-anthropic-billing-header"

    def _has_billing_line(self) -> bool:
        """Return whether the system prompt starts with Claude Code's billing line.

        That line is dropped: it changes with every request, so no prefix would be cached.
        """
        first = self.system[0].text if self.system and isinstance(self.system, list) else None
        return bool(first and re.fullmatch(r"x-anthropic-billing-header:.*\s*", first))

    def conversation(self) -> Conversation:
        system = join_parts(self.system[1:] if self._has_billing_line() else self.system, "system")
        messages = [Message("system", system)] if system else []
        for index, message in enumerate(self.messages):
            messages += message.to_messages(f"messages[{index}]")
        # In this API, an assistant message at the end is the start of the answer.
        begun = messages[-1].role == "assistant" and not messages[-1].calls
        return Conversation(
            tuple(messages),
            tuple(
                Tool(tool.name, tool.description, tool.input_schema, tool.strict)
                for tool in self.tools
            ),
            "continued" if begun else "new_turn",
            self.chat_template_kwargs,
            self._thinking(),
        )

    def _thinking(self) -> Thinking:
        effort, asked = self.output_config.effort or None, self.thinking
        if asked is None:
            return Thinking("output_config.effort", effort=effort)
        return Thinking("thinking", asked.type != "disabled", effort, asked.budget_tokens)
