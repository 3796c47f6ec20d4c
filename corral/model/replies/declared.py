"""Reads the format that a checkpoint declares in its `response_template`.

transformers parses replies with those patterns, but a grammar needs the markers themselves. So a
field is used where its patterns are fixed text, apart from whitespace, names, keys and values.
"""

import re
from dataclasses import replace
from typing import Any

from corral.model.replies.builtin import HERMES
from corral.model.replies.formats import (
    KEY,
    NAME,
    CallFormat,
    Markers,
    Parameters,
    Reasoning,
    ReplyFormat,
)
from corral.model.replies.samples import Samples, units

Field = dict[str, Any]

_VALUE = "$VALUE"
_GROUPS = {"name": NAME, "key": KEY, "value": _VALUE}
_TOKEN = re.compile(
    r"\(\?P<(?P<group>name|key|value)>[^()]*\)|(?P<layout>\\s\*|\\n\?)|(?P<space>\\s\+)"
    r"|(?P<line>\\n)|\\(?P<text>\W)|(?P<plain>[^\\.^$*+?{}\[\]|()])|.",
    re.DOTALL,
)
_KEYWORDS = Parameters(key=KEY, string=None, others=(Markers("="),), quote="'", between=", ")


def with_declared(form: ReplyFormat, declared: dict[str, Any], samples: Samples) -> ReplyFormat:
    """Return a learnt format with the declared markers wherever the two disagree.

    Where they agree the learnt ones stay, since those have the model's whitespace too.
    """
    fields = {k: v for k, v in _mapping(declared.get("fields")).items() if isinstance(v, dict)}

    def markers(*names: str) -> Markers:
        field = next((fields[name] for name in names if name in fields), {})
        return Markers(_anchor(field, "open"), samples.until_stop(_anchor(field, "close")))

    thought, text = markers("reasoning_content", "thinking", "reasoning"), markers("content")
    if thought.opener.strip() and thought.closer.strip():
        form = replace(form, thinks=True)
        if not _begin_alike(thought.closer, form.reasoning.closer):
            form = replace(form, reasoning=Reasoning(opener=thought.opener, closer=thought.closer))
    if text.opener.strip() and not _begin_alike(text.opener, form.texts[0].opener):
        form = replace(form, texts=(text,))
    calls = _calls(fields.get("tool_calls", {}), markers("tool_calls"))
    if calls and not any(calls.opener.strip() in each.opener + each.head for each in form.calls):
        form = replace(form, calls=(calls,))
    return form


def _calls(field: Field, markers: Markers) -> CallFormat | None:
    opener, name, middle = markers.opener.partition(NAME)
    closer, options = markers.closer, _mapping(field.get("content_args"))
    between = closer + opener if field.get("repeats") else None
    form = CallFormat(opener=opener, head=name + middle, between=between, closer=closer)
    match field.get("content"):
        case _ if not opener.strip():
            return None
        case "json" if name and not options:
            return form
        case "json" if not options and field.get("transform_each"):
            return replace(HERMES, opener=f"{opener}[", between=", ", closer=f"]{closer}")
        case "json" if not options:
            return replace(HERMES, opener=opener, between=between, closer=closer)
        case "python-call-list" if not name:
            listed = replace(form, opener=f"{opener}[", between="), ", closer=f")]{closer}")
            return replace(listed, head=f"{NAME}(", parameters=_KEYWORDS)
        case "xml-inline" if name:
            key, _, around = _fixed_text(options.get("tag_pattern")).partition(KEY)
            value = Markers(*around.split(_VALUE)[:2])
            if key and value.opener and value.closer:
                parameters = Parameters(key=key + KEY, string=value, others=(value,))
                return replace(form, parameters=parameters)
    return None


def _anchor(field: Field, side: str) -> str:
    """Return the text that opens or closes a field, or "" if that is no fixed text."""
    literal = field.get(side)
    literal = literal[0] if isinstance(literal, list) and literal else literal
    return literal if isinstance(literal, str) else _fixed_text(field.get(f"{side}_pattern"))


def _fixed_text(pattern: Any) -> str:
    """Return the text that a pattern matches, with slots for its groups, or "" if it varies."""
    text = ""
    for token in _TOKEN.finditer(pattern if isinstance(pattern, str) else ""):
        match token.lastgroup:
            case "group":
                text += _GROUPS[token["group"]]
            case "text" | "plain":
                text += token[0][-1]
            case "layout" | "space" | "line":
                text += {"layout": "", "space": " ", "line": "\n"}[token.lastgroup]
            case _:
                return ""
    return text


def _begin_alike(one: str, other: str) -> bool:
    return units(one.strip())[:1] == units(other.strip())[:1]


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
