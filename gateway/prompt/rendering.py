"""Hands a conversation to a template in the representation that the template takes."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from corral.gateway.prompt.conversation import Conversation, LoadedImage, Message, ToolCall
from corral.model.template import Budget, Template, TemplateRefusal
from corral.model.tokenizer import Tokenizer

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")

Escape = Callable[[str], str]

IdStyle = Literal["as given", "short", "named"]
"""Mistral wants nine letters or digits. Kimi wants `functions.NAME:INDEX`, and shows no name."""


@dataclass(frozen=True)
class Style:
    """Details in which templates differ. The defaults are OpenAI's own."""

    content_as_parts: bool = False
    arguments_as_object: bool = False
    null_beside_calls: bool = False
    call_ids: IdStyle = "as given"
    reasoning_as_part: bool = False


@dataclass(frozen=True)
class Renderer:
    """Renders conversations with one template, in that template's style."""

    template: Template
    tokenizer: Tokenizer
    style: Style = Style()

    def render(self, conversation: Conversation, budget: Budget) -> str:
        """Return the prompt's text, in which only the template's own markers are control tokens."""
        escape = self.tokenizer.escape_special
        if images := conversation.loaded_images():
            escape = self._also_escaping(images[0].placeholder)
        variables = {
            **_escaped(conversation.template_kwargs, escape),
            "messages": list(self._messages(conversation.messages, escape)),
            "tools": [_escaped(tool.definition(), escape) for tool in conversation.tools] or None,
            "add_generation_prompt": conversation.ending == "new_turn",
        }
        text = self.template.render(budget, variables)
        return _expanded(text, images, budget) if images else text

    def _also_escaping(self, placeholder: str) -> Escape:
        """Some tokenizers do not mark the placeholder as special, yet no text may bring one."""
        as_text = self.tokenizer.escape_markers(placeholder)
        return lambda text: self.tokenizer.escape_special(text).replace(placeholder, as_text)

    def _messages(self, messages: tuple[Message, ...], escape: Escape) -> Iterator[Any]:
        # Some clients use an id again, so a result answers the latest call that has it.
        latest: dict[str | None, dict[str, Any]] = {}
        count = 0
        for message in messages:
            calls = [self._call(call, index) for index, call in enumerate(message.calls, count)]
            latest.update(zip((call.id for call in message.calls), calls, strict=True))
            count += len(calls)
            optional: dict[str, Any] = {"tool_calls": calls}
            if answered := latest.get(message.call_id):
                optional.update(tool_call_id=answered["id"], name=answered["function"]["name"])
            elif message.call_id:
                optional.update(tool_call_id=self._short(message.call_id))
            optional["name"] = message.name or optional.get("name")
            for key in ("reasoning_content", "reasoning", "thinking"):
                optional[key] = None if self.style.reasoning_as_part else message.reasoning
            shaped = {"role": message.role, "content": self._content(message)}
            shaped.update((key, value) for key, value in optional.items() if value)
            # The model's own turns may hold markers such as <think>. Users' and tools' may not.
            is_untrusted = message.role in ("user", "tool")
            yield _escaped(shaped, self.tokenizer.escape_markers if is_untrusted else escape)

    def _content(self, message: Message) -> Any:
        if not isinstance(message.content, str):
            return [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in message.content
            ]
        text = {"type": "text", "text": message.content}
        if self.style.reasoning_as_part and message.reasoning:
            thinking = {"type": "thinking", "thinking": message.reasoning}
            return [thinking, text] if message.content else [thinking]
        if self.style.null_beside_calls and message.calls and not message.content:
            return None
        return [text] if self.style.content_as_parts else message.content

    def _call(self, call: ToolCall, index: int) -> dict[str, Any]:
        call_id, prefix = self._short(call.id), f"functions.{call.name}:"
        if self.style.call_ids == "named" and not call_id.startswith(prefix):
            call_id = f"{prefix}{index}"
        arguments: Any = call.arguments
        if self.style.arguments_as_object and (arguments := parse_arguments(call)) is None:
            # The model must see what went wrong, and the template takes only an object.
            arguments = {"malformed_arguments": call.arguments}
        function = {"name": call.name, "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}

    def _short(self, call_id: str) -> str:
        if self.style.call_ids == "short" and not _SHORT_ID.fullmatch(call_id):
            return hashlib.sha256(call_id.encode()).hexdigest()[:9]
        return call_id


def parse_arguments(call: ToolCall) -> Any:
    """Return a call's arguments, or None if they are not JSON, as when the call was cut off."""
    try:
        arguments = json.loads(call.arguments)
        json.dumps(arguments, ensure_ascii=False).encode()  # Half a surrogate pair is no text.
    except (ValueError, RecursionError):
        return None
    return {} if arguments is None else arguments


def _expanded(text: str, images: list[LoadedImage], budget: Budget) -> str:
    """Return a prompt with each image's expansion in place of its placeholder."""
    first, *rest = text.split(images[0].placeholder)
    if len(rest) != len(images):
        raise TemplateRefusal(f"it writes {len(rest)} of their {len(images)} images.")
    budget.check(len(text) + sum(len(image.expansion) for image in images))
    return first + "".join(each.expansion + after for each, after in zip(images, rest, strict=True))


def _escaped(value: Any, escape: Escape) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, list):
        return [_escaped(item, escape) for item in value]
    if isinstance(value, dict):
        return {escape(key): _escaped(item, escape) for key, item in value.items()}
    return value
