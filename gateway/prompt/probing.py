"""Finds what a template accepts by trying it, once, rather than from a table of model names."""

import itertools
import re
from dataclasses import dataclass, replace
from typing import cast

from corral.errors import InvalidRequest
from corral.gateway.prompt.conversation import Conversation, Message, Role, Tool, ToolCall
from corral.gateway.prompt.rendering import Renderer, Style
from corral.model.template import Budget
from corral.settings import Limits

_QUESTION = Message("user", "Zq7question")
_CALL = ToolCall("call_with_a_long_id", "zq7function", '{"zq7key": "zq7value"}')
_HISTORY = (
    _QUESTION,
    Message("assistant", "", (_CALL,)),
    Message("tool", "Zq7result", call_id=_CALL.id),
)
_TOOL = Tool("zq7tool", "Does it.", {"type": "object", "properties": {"on": {"type": "boolean"}}})
# A template that never ends must not keep a gateway from loading other models.
_LIMITS = Limits(max_template_seconds=0.2)
# Quoted twice, or printed as a Python dict.
_GARBLED = re.compile(r"""\\"zq7key|'zq7key': """)


@dataclass(frozen=True)
class Traits:
    """What a chat template was found to support."""

    style: Style
    has_developer_role: bool
    shows_names: bool
    shows_tools: bool
    sample_call: str | None
    """How the template writes a call and its result, or None if it cannot."""


def probe(renderer: Renderer) -> Traits:
    """Find a template's traits by rendering sample conversations with it."""

    def attempt(style: Style, *messages: Message, tools: tuple[Tool, ...] = ()) -> str:
        try:
            return replace(renderer, style=style).render(
                Conversation(messages, tools), Budget(_LIMITS)
            )
        except InvalidRequest:
            return ""

    style = Style(content_as_parts=_QUESTION.content not in attempt(Style(), _QUESTION))

    sample_call = None
    for choices in itertools.product((False, True), repeat=3):
        candidate = Style(style.content_as_parts, *choices)
        text = attempt(candidate, *_HISTORY)
        if all(
            part in text for part in (_CALL.name, "zq7value", "Zq7result")
        ) and not _GARBLED.search(text):
            style, sample_call = candidate, text.partition(_QUESTION.content)[2]
            break

    def takes_role(role: str) -> bool:
        return "Zq7rule" in attempt(style, Message(cast(Role, role), "Zq7rule"), _QUESTION)

    return Traits(
        style,
        # Many templates print whatever role they are given, though their model never saw it.
        has_developer_role=takes_role("developer") and not takes_role("zq7role"),
        shows_names="Zq7name" in attempt(style, replace(_QUESTION, name="Zq7name")),
        shows_tools=_TOOL.name in attempt(style, _QUESTION, tools=(_TOOL,)),
        sample_call=sample_call,
    )
