"""Hands a conversation to a template in the representation that the template takes."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from corral.errors import InvalidRequest, quote
from corral.gateway.prompt.conversation import Conversation, Message, ToolCall
from corral.model.template import Budget, Template
from corral.model.tokenizer import Tokenizer

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class Style:
    """Details in which templates differ. The defaults are OpenAI's own."""

    content_as_parts: bool = False
    arguments_as_object: bool = False
    null_beside_calls: bool = False
    short_call_ids: bool = False


@dataclass(frozen=True)
class Renderer:
    """Renders conversations with one template, in that template's style."""

    template: Template
    tokenizer: Tokenizer
    style: Style = Style()

    def render(self, conversation: Conversation, budget: Budget) -> str:
        """Return the prompt's text, in which only the template's own markers are control tokens."""
        escape = self.tokenizer.escape_special
        names = {call.id: call.name for message in conversation.messages for call in message.calls}
        variables = {
            **_escaped(conversation.template_kwargs, escape),
            "messages": [self._message(message, names) for message in conversation.messages],
            "tools": [_escaped(tool.definition(), escape) for tool in conversation.tools] or None,
            "add_generation_prompt": conversation.ending == "new_turn",
        }
        return self.template.render(budget, variables)

    def _message(self, message: Message, call_names: dict[str, str]) -> Any:
        content: Any = message.content
        if self.style.content_as_parts:
            content = [{"type": "text", "text": content}]
        if self.style.null_beside_calls and message.calls and not message.content:
            content = None
        optional = {
            "tool_calls": [self._call(call) for call in message.calls],
            "tool_call_id": message.call_id and self._call_id(message.call_id),
            "name": message.name or call_names.get(message.call_id or ""),
            "reasoning_content": message.reasoning,
            "thinking": message.reasoning,
        }
        shaped = {"role": message.role, "content": content} | {
            k: v for k, v in optional.items() if v
        }
        # The model's own turns may hold markers such as <think>. Users' and tools' may not.
        untrusted = message.role in ("user", "tool")
        tokenizer = self.tokenizer
        return _escaped(shaped, tokenizer.escape_markers if untrusted else tokenizer.escape_special)

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = parse_arguments(call) if self.style.arguments_as_object else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"id": self._call_id(call.id), "type": "function", "function": function}

    def _call_id(self, call_id: str) -> str:
        if self.style.short_call_ids and not _SHORT_ID.fullmatch(call_id):
            return hashlib.sha256(call_id.encode()).hexdigest()[:9]
        return call_id


def parse_arguments(call: ToolCall) -> Any:
    try:
        arguments = json.loads(call.arguments)
        json.dumps(arguments, ensure_ascii=False).encode()  # Half a surrogate pair is no text.
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(
            f"The arguments of tool call {quote(call.id)} are not valid JSON: "
            f"{quote(call.arguments)}.",
            param="messages",
        ) from error
    return arguments


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, list):
        return [_escaped(item, escape) for item in value]
    if isinstance(value, dict):
        return {escape(key): _escaped(item, escape) for key, item in value.items()}
    return value
