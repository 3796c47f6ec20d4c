"""Writes the grammar of tool calls, in the model's own format."""

import os
import re
from dataclasses import dataclass
from typing import Any

from corral.gateway.constraints.lark import Lark, either
from corral.gateway.constraints.parts import Arguments, Grammar, Part, Regex, Schema, TextInput
from corral.gateway.prompt.conversation import Tool
from corral.model.replies.formats import NAME, REST, TAG, CallFormat
from corral.model.replies.parser import Syntax

LAYOUT = r"/[ \n]{1,4}/?"

_BRING_FURTHER_KEYS = frozenset(
    {"$ref", "allOf", "anyOf", "oneOf", "if", "minProperties", "propertyNames"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}
)
_LAST_TAG = re.compile(rf"\s*(?:{TAG.pattern})\Z")


@dataclass(frozen=True)
class ToolUse:
    """The calls that an answer may, or must, make."""

    tools: dict[str, Tool]
    """The tools that may be called, by their place in the request, such as `tools[0]`."""
    required: bool
    parallel: bool

    @property
    def needs_grammar(self) -> bool:
        tools = self.tools.values()
        return self.required or not self.parallel or any(tool.strict for tool in tools)


class CallRules:
    """The rules for calls, in each of the ways in which the model may write them."""

    def __init__(self, lark: Lark, use: ToolUse, syntax: Syntax) -> None:
        self._lark, self._use = lark, use
        self._forms = [form for form in syntax.form.calls if REST not in form.head]
        self._texts_have_openers = bool(syntax.form.texts[0].opener)
        self.parts = {
            f"arguments{index}": _part(param, tool, use, syntax)
            for index, (param, tool) in enumerate(use.tools.items())
        }

    def direct(self, *, after_layout: bool) -> str:
        """Return the items for calls with no text before them."""
        choices = []
        for form in self._forms:
            if self._texts_have_openers:
                # One lexeme up to the name, or the lexer would lose it in the opener of a text.
                choices.append(self._calls(form, lead=form.opener))
                continue
            opener = form.opener.lstrip()
            layout = LAYOUT if after_layout or opener != form.opener else ""
            choices.append(f"{layout} {self._lark.literal(opener)} {self._calls(form)}")
        return self._lark.rule("calls", either(choices))

    def after_text(self) -> list[str]:
        """Return the items for free text that ends in calls. An opener's first tag starts them."""
        choices = []
        for form in self._forms:
            if form.follows_text:
                opener = form.opener.lstrip()
                tag = TAG.match(opener)
                trigger = tag[0] if tag else opener.rstrip()
                rest = self._lark.literal(opener.removeprefix(trigger))
                choices.append(f"{self._lark.through(trigger)} {rest} {self._calls(form)}")
        return choices

    def _call(self, form: CallFormat, lead: str = "") -> str:
        lark = self._lark
        bodies = [
            f"{lark.literal(lead + form.head, {NAME: name})} @{part} "
            + lark.literal(form.tail, {NAME: name})
            for part, tool in zip(self.parts, self._use.tools.values(), strict=True)
            for name in tool.names
        ]
        return lark.rule("call", " | ".join(bodies))

    def _calls(self, form: CallFormat, lead: str = "") -> str:
        """Return the items for calls and their closer. `lead` is what is left of the opener."""
        lark, first = self._lark, self._call(form, lead)
        between = form.between if self._use.parallel else None
        closer = form.closer.rstrip()
        space = lark.literal(form.closer.removeprefix(closer))
        ending = space and f"({space})?"
        if between is None:
            return f"{first} {self._closer(form, closer, ending)}"
        call = self._call(form)
        # llguidance's lexer never goes back, so the closer must not be the start of a lexeme.
        if closer and between.startswith(closer):
            rest, end = lark.literal(between.removeprefix(closer)), lark.literal(closer)
            return f"{first} {end} ({rest} {call} {end})* {ending}"
        return f"{first} ({lark.literal(between)} {call})* {self._closer(form, closer, ending)}"

    def _closer(self, form: CallFormat, closer: str, optional: str) -> str:
        """Return the items that end the calls. Templates differ in whether the last tags come."""
        ends_call = os.path.commonprefix([closer, form.between or ""])  # noqa: RUF071
        while (tag := _LAST_TAG.search(closer)) and tag.start() >= len(ends_call):
            closer, optional = closer[: tag.start()], f"({self._lark.literal(tag[0])} {optional})?"
        return f"{self._lark.literal(closer)} {optional}"


def _part(param: str, tool: Tool, use: ToolUse, syntax: Syntax) -> Part:
    arguments = _arguments(param, tool, use, syntax)
    if (grammar := tool.grammar) is None:
        return arguments
    (key,) = arguments.schema["properties"]
    kind = Regex if grammar.syntax == "regex" else Grammar
    return TextInput(param, arguments, key, kind(f"{param}.format.definition", grammar.definition))


def _arguments(param: str, tool: Tool, use: ToolUse, syntax: Syntax) -> Schema | Arguments:
    schema = _closed_schema(tool) if use.required or tool.strict else {"type": "object"}
    form = syntax.form.calls[0]
    if form.parameters is None:
        return Schema(param, schema, form.may_be_compact)
    ends = [end for end in (form.closer, form.between) if end]
    listed = (tool.parameters or {}).get("properties")
    keys = list(listed) if isinstance(listed, dict) and "properties" not in schema else []
    return Arguments(param, schema, form.parameters, ends, syntax.symbols.marker_ids, keys)


def _closed_schema(tool: Tool) -> dict[str, Any]:
    """Return the schema of a tool's arguments.

    It allows only the listed parameters, unless the tool's own schema says otherwise.
    """
    schema: dict[str, Any] = {"type": "object", **(tool.parameters or {"properties": {}})}
    listed, required = schema.get("properties"), schema.get("required", [])
    combined = schema.keys() & _BRING_FURTHER_KEYS
    well_formed = isinstance(listed, dict) and isinstance(required, list)
    if well_formed and not combined and all(str(name) in schema["properties"] for name in required):
        schema.setdefault("additionalProperties", False)
    return schema
