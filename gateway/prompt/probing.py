"""Finds what a template accepts by trying it, once, rather than from a table of model names."""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast, get_args

from corral.errors import InvalidRequest
from corral.gateway.prompt.conversation import Conversation, Message, Role, Tool, ToolCall
from corral.gateway.prompt.rendering import IdStyle, Renderer, Style
from corral.model.replies.samples import CALL_IDS, FUNCTIONS, SampleTurn
from corral.model.template import Budget, TemplateRefusal
from corral.settings import Limits

_QUESTION = Message("user", "Zq7question")
_CALL = ToolCall("call_with_a_long_id", "zq7function", '{"zq7key": "zq7value"}')
_CALLING = Message("assistant", "", (_CALL,))
_RESULT = Message("tool", "Zq7result", call_id=_CALL.id)
_THOUGHT = "Zq7thought"
_PARAMETERS = {"type": "object", "properties": {"on": {"type": "boolean", "description": "Is on."}}}
_TOOL = Tool("zq7tool", "Does it.", _PARAMETERS)
# A template that never ends must not keep a gateway from loading other models.
_LIMITS = Limits(max_template_seconds=0.2)
# Quoted twice, or printed as a Python dict.
_GARBLED = re.compile(r"""\\"zq7key|'zq7key': """)
# The variables by which templates turn thinking off and on.
_SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning": (False, True),
    "thinking_mode": ("disabled", "enabled"),
}
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class Traits:
    """What a chat template was found to support."""

    style: Style
    has_developer_role: bool
    keeps_later_system: bool
    """Whether a system message in mid-conversation is written where it stands."""
    shows_names: bool
    shows_reasoning: bool
    tool_prompt: str | None
    """A prompt that offers a tool, or None if the template leaves tools out."""
    writes_calls: bool
    takes_text_with_reasoning: bool
    """Whether one turn may have reasoning, text and a call."""
    takes_empty_turns: bool
    thinking_switches: dict[str, tuple[Any, Any]]
    """The variables that turn thinking off and on, each with those two values."""
    efforts: tuple[str, ...]
    """The values of `reasoning_effort` that it takes, lowest first, if it has that variable."""

    def switched(self, *, on: bool) -> dict[str, Any]:
        """Return the template's variables that turn thinking on or off."""
        return {name: values[on] for name, values in self.thinking_switches.items()}


def probe(renderer: Renderer) -> Traits:
    """Find a template's traits by rendering sample conversations with it."""

    def attempt(style: Style, *messages: Message, **fields: Any) -> str:
        return _attempt(replace(renderer, style=style), Conversation(messages, **fields))

    style = Style(content_as_parts=_QUESTION.text not in attempt(Style(), _QUESTION))
    for_calls = _style_for_calls(replace(renderer, style=style))
    style = for_calls or style

    def prompt_with(name: str, value: Any) -> str:
        is_used = name in renderer.template.variables
        return attempt(style, _QUESTION, template_kwargs={name: value}) if is_used else ""

    switches, efforts = _thinking_controls(prompt_with)
    on = {name: values[True] for name, values in switches.items()}

    def shows_reasoning(style: Style) -> bool:
        turns = (Message("assistant", "Yes."), _CALLING)
        thinking = (replace(turn, reasoning=_THOUGHT) for turn in turns)
        texts = (
            attempt(style, _QUESTION, t, ending="closed", template_kwargs=on) for t in thinking
        )
        # A template that knows no such part may print it as Python or JSON.
        return any(re.search(f"{_THOUGHT}(?!['\"])", text) for text in texts)

    if not shows_reasoning(style) and shows_reasoning(replace(style, reasoning_as_part=True)):
        style = replace(style, reasoning_as_part=True)

    def takes_role(role: str) -> bool:
        return "Zq7rule" in attempt(style, Message(cast(Role, role), "Zq7rule"), _QUESTION)

    def takes(turn: Message) -> bool:
        return bool(attempt(style, _QUESTION, turn, _RESULT))

    tool_prompt = attempt(style, _QUESTION, tools=(_TOOL,))
    answer, rule = Message("assistant", "Zq7answer"), Message("system", "Zq7rule")
    after_answer = attempt(style, _QUESTION, answer, rule, _QUESTION).partition(answer.text)[2]
    speaking = replace(_CALLING, content="Yes.")
    return Traits(
        style,
        # Many templates print whatever role they are given, though their model never saw it.
        has_developer_role=takes_role("developer") and not takes_role("zq7role"),
        keeps_later_system=rule.text in after_answer,
        shows_names="Zq7name" in attempt(style, replace(_QUESTION, name="Zq7name")),
        shows_reasoning=shows_reasoning(style),
        tool_prompt=tool_prompt if _TOOL.name in tool_prompt else None,
        writes_calls=for_calls is not None,
        takes_text_with_reasoning=takes(replace(speaking, reasoning=_THOUGHT))
        or not takes(speaking),
        takes_empty_turns=bool(attempt(style, _QUESTION, Message("assistant", ""), _QUESTION)),
        thinking_switches=switches,
        efforts=efforts,
    )


def render_sample(
    renderer: Renderer, traits: Traits, turn: SampleTurn | None, thinking: bool
) -> str:
    """Return what follows a question: the turn, or without one the prompt for it."""
    tools = tuple(replace(_TOOL, name=name) for name in FUNCTIONS) if traits.tool_prompt else ()
    conversation = Conversation((_QUESTION,), tools, template_kwargs=traits.switched(on=thinking))
    if turn:
        calls = tuple(
            ToolCall(call_id, name, json.dumps(arguments))
            for call_id, (name, arguments) in zip(CALL_IDS, turn.calls, strict=False)
        )
        answer = Message("assistant", turn.text, calls, reasoning=turn.reasoning or None)
        conversation = replace(conversation, messages=(_QUESTION, answer), ending="closed")
    return _attempt(renderer, conversation).rpartition(_QUESTION.text)[2]


def _thinking_controls(
    prompt_with: Callable[[str, Any], str],
) -> tuple[dict[str, tuple[Any, Any]], tuple[str, ...]]:
    """Return a template's switches for thinking, and the efforts that it takes."""

    def is_switch(name: str, values: tuple[Any, Any]) -> bool:
        off, on = (prompt_with(name, value) for value in values)
        return bool(off and on and off != on)

    switches = {name: values for name, values in _SWITCHES.items() if is_switch(name, values)}
    # It prints whatever it is given, but its model has seen only the usual three.
    if "zq7effort" in prompt_with("reasoning_effort", "zq7effort"):
        return switches, ("low", "medium", "high")
    for values in (("none", "high"), ("no_think", "high")):
        if not switches and is_switch("reasoning_effort", values):
            switches = {"reasoning_effort": values}
    return switches, tuple(effort for effort in EFFORTS if prompt_with("reasoning_effort", effort))


def _style_for_calls(renderer: Renderer) -> Style | None:
    """Return the style in which the template writes a call and its result, if it can."""

    def history(style: Style) -> str | None:
        conversation = Conversation((_QUESTION, _CALLING, _RESULT), (_TOOL,))
        text = _attempt(replace(renderer, style=style), conversation)
        call, found, _ = text.partition(_RESULT.text)
        is_whole = found and _CALL.name in call and "zq7value" in call
        return text if is_whole and not _GARBLED.search(text) else None

    for call_ids, null_beside_calls in itertools.product(get_args(IdStyle), (False, True)):
        as_text = replace(renderer.style, call_ids=call_ids, null_beside_calls=null_beside_calls)
        as_object = replace(as_text, arguments_as_object=True)
        # As text, arguments keep the model's own spacing, and so its cached tokens. But a template
        # that has a syntax of its own for them must get an object.
        if (text := history(as_text)) and history(as_object) in (text, None):
            return as_text
        if history(as_object):
            return as_object
    return None


def _attempt(renderer: Renderer, conversation: Conversation) -> str:
    """Return the conversation's prompt, or "" if the template refuses it."""
    try:
        return renderer.render(conversation, Budget(_LIMITS))
    except TemplateRefusal:
        if conversation.tools:
            return ""
        # A checkpoint's template for tools may fail without any.
        return _attempt(renderer, replace(conversation, tools=(_TOOL,)))
    except InvalidRequest:
        return ""
