"""OpenAI's chat messages and tools, which generating and counting both take."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from corral.gateway.api.fields.content import ContentPart, read_content
from corral.gateway.http.bodies import Body, Int, Refused, invalid_field
from corral.gateway.prompt.conversation import (
    Conversation,
    Message,
    Role,
    Thinking,
    Tool,
    ToolCall,
    join_contents,
)

CHAT_ENDINGS: Refused = {"add_generation_prompt": (True,), "continue_final_message": (False,)}
"""The fields that set how a chat prompt ends, which the other dialects refuse."""


ThinkingBudget = Annotated[Int, Field(ge=0, description="The most tokens of reasoning.")]


class FunctionCall(Body):
    name: Annotated[str, Field(min_length=1)]
    arguments: str | dict[str, Any] = ""


class MessageToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Body):
    refused = {"function_call": (), "audio": (), "images": ([],)}

    role: Role
    content: str | list[ContentPart] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: list[MessageToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = Field(None, description="Another name for `reasoning_content`.")

    def to_message(self, param: str) -> Message:
        if self.role != "assistant" and self.content is None:
            raise invalid_field(f"{param}.content", "is required.")
        if self.role != "assistant" and self.tool_calls:
            raise invalid_field(param, f"has tool_calls, but the role {self.role}.")
        said = read_content(self.content or "", self.role, f"{param}.content")
        calls = (
            ToolCall(call.id, call.function.name, arguments_text(call.function.arguments))
            for call in self.tool_calls
        )
        content = join_contents("\n", filter(None, [said, self.refusal]))
        reasoning = "\n".join(dict.fromkeys(filter(None, [self.reasoning_content, self.reasoning])))
        return Message(
            self.role, content, tuple(calls), self.tool_call_id, self.name, reasoning or None
        )


class FunctionDefinition(Body):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class ToolDefinition(Body):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class PromptOptions(Body):
    """The fields besides `messages` that shape a chat prompt."""

    refused: ClassVar[Refused] = {"chat_template": (), "documents": ([],), "functions": ([],)}

    tools: list[ToolDefinition] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = Field(None, description="`none` turns thinking off.")
    thinking_token_budget: ThinkingBudget | None = None

    def prompt_options_set(self) -> list[str]:
        """Return the names of the options that were given, which a raw prompt ignores."""
        return sorted(self.model_fields_set & PromptOptions.model_fields.keys())

    def conversation(self, messages: Sequence[ChatMessage]) -> Conversation:
        if not messages:
            raise invalid_field("messages", "is empty; it needs at least one message.")
        turns = tuple(each.to_message(f"messages[{at}]") for at, each in enumerate(messages))
        kwargs = self.chat_template_kwargs
        effort, budget = self.reasoning_effort, self.thinking_token_budget
        thinking = Thinking.from_effort("reasoning_effort", effort, budget)
        tools = tuple(tool.function.to_tool() for tool in self.tools)
        if not self.continue_final_message:
            if self.add_generation_prompt is False:
                return Conversation(turns, tools, "closed", kwargs, thinking)
            return Conversation(turns, tools, "new_turn", kwargs, thinking)
        if self.add_generation_prompt:
            conflict = "add_generation_prompt"
        elif turns[-1].calls:
            conflict = "tool_calls in that message"
        else:
            return Conversation(turns, tools, "continued", kwargs, thinking)
        raise invalid_field("continue_final_message", f"does not go with {conflict}.")


def arguments_text(arguments: str | dict[str, Any]) -> str:
    """Return a call's arguments as JSON text. Blank arguments become `{}`."""
    if isinstance(arguments, dict):
        return json.dumps(arguments, ensure_ascii=False)
    return arguments.strip() or "{}"
