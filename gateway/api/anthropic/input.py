"""The input of Anthropic's Messages API."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from corral.gateway.api.anthropic.blocks import Block, checked
from corral.gateway.api.anthropic.tools import (
    AnthropicTool,
    AnthropicToolChoice,
    Toolbox,
    unused_fields,
)
from corral.gateway.api.fields.constraints import FlatFormat
from corral.gateway.api.fields.content import ContentPart, read_text
from corral.gateway.api.fields.conversation import (
    CHAT_ENDINGS,
    ThinkingBudget,
    arguments_text,
)
from corral.gateway.http.bodies import Body, Refused, invalid_field
from corral.gateway.prompt.conversation import (
    Content,
    Conversation,
    Message,
    Thinking,
    ToolCall,
    join_contents,
)


class AnthropicMessage(Body):
    refused = {"tool_calls": ([],)}

    role: Literal["user", "assistant", "system"]
    content: str | list[Block] | None = None

    def to_messages(self, toolbox: Toolbox, param: str) -> Iterator[Message]:
        """Yield a message for each tool result, and then one for all other blocks."""
        if self.content is None:
            if self.role != "system":  # That may bring only settings.
                raise invalid_field(f"{param}.content", "is required.")
            return
        if isinstance(self.content, str) or not self.content:
            yield Message(self.role, self.content if isinstance(self.content, str) else "")
            return
        results: list[tuple[str, list[Content]]] = []  # Each call's id, and what answers it.
        contents, rest = [], []
        for place, block in checked(self.content, self.role, f"{param}.content").items():
            content = block.to_content(toolbox, place)
            if block.type == "tool_result":
                results.append((block.tool_use_id, [content or ""]))
            elif results and block.is_reminder:  # A turn of its own would be a new question.
                results[-1][1].append(block.text)
            else:
                if content is not None:
                    contents.append(content)
                rest.append(block)
        for call_id, parts in results:
            yield Message("tool", join_contents("\n\n", parts), call_id=call_id)
        if rest:
            uses = [block for block in rest if block.type == "tool_use"]
            calls = tuple(ToolCall(use.id, use.name, arguments_text(use.input)) for use in uses)
            thoughts = "\n".join(block.reasoning for block in rest if block.type == "thinking")
            text = join_contents("\n", contents)
            yield Message(self.role, text, calls, reasoning=thoughts or None)


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"] = Field(
        description="`between_tools` turns thinking off, like `disabled`."
    )
    budget_tokens: ThinkingBudget | None = None
    display: str = Field("summarized", description="`omitted` sends it only as a signature.")

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        yield from super().unknown_fields(prefix)
        if self.display not in ("summarized", "omitted"):
            yield f"{prefix}display"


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
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = {}

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        yield from super().unknown_fields(prefix)
        yield from unused_fields(self.tools)
        if self._has_billing_line():
            yield "system.x-anthropic-billing-header"

    def _has_billing_line(self) -> bool:
        """Return whether the system prompt starts with Claude Code's billing line.

        That line is dropped: it changes with every request, so no prefix would be cached.
        """
        first = self.system[0].text if self.system and isinstance(self.system, list) else None
        return bool(first and re.fullmatch(r"x-anthropic-billing-header:.*+\s*", first))

    def conversation(self) -> tuple[Conversation, Toolbox]:
        """Return the conversation, and its tools as they stand at its end."""
        toolbox = Toolbox(self.tools, self.tool_choice.name)
        system = read_text(self.system[1:] if self._has_billing_line() else self.system, "system")
        messages = [Message("system", system)] if system else []
        for index, message in enumerate(self.messages):
            messages += message.to_messages(toolbox, f"messages[{index}]")
        if not messages:
            raise invalid_field("messages", "holds nothing that a model can read.")
        # In this API, an assistant message at the end is the start of the answer.
        begun = messages[-1].role == "assistant" and not messages[-1].calls
        conversation = Conversation(
            tuple(messages),
            toolbox.listed,
            "continued" if begun else "new_turn",
            self.chat_template_kwargs,
            self._thinking(),
            tuple(toolbox.unlisted.values()),
        )
        return conversation, toolbox

    def _thinking(self) -> Thinking:
        effort, asked = self.output_config.effort or None, self.thinking
        if asked is None:
            return Thinking("output_config.effort", effort=effort)
        is_on = asked.type in ("enabled", "adaptive")
        return Thinking("thinking", is_on, effort, asked.budget_tokens)
