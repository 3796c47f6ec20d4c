"""Writes the grammar of values in a syntax of the model's own: Python's, or with other quotes."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from corral.gateway.constraints.arguments.branches import (
    Branch,
    Node,
    branches,
    further_member,
    of_constant,
)
from corral.gateway.constraints.arguments.strings import quoted_constant, quoted_string, raw_string
from corral.gateway.constraints.lark import ANY_KEY, Lark, either
from corral.gateway.constraints.probing import json_rule
from corral.model.replies.formats import Parameters
from corral.model.replies.value_types import type_of

Member = Callable[[str | None, Node, bool], str]
"""Returns the items for an object's member, given its key if listed, its schema and if it leads."""

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# A schema that intersects its own recursion has no end of subschemas.
_MAX_RULES = 5000


def members(lark: Lark, branch: Branch, root: dict[str, Any], member: Member, *, sort: bool) -> str:
    """Return the items for one or more members of an object, or "" if it can have none."""
    further, required = further_member(branch), branch.get("required", [])
    listed = dict(branch.get("properties", {}))
    listed |= {key: further for key in required if key not in listed}
    keys = sorted(listed, key=str.lower) if sort else listed
    # Backwards: what may follow a member, and what may lead if no member came before.
    following = leading = ""
    if branches(further, root):
        following = f"({member(None, further, False)})*"
        leading = f"{member(None, further, True)} {following}"
    for key in reversed([key for key in keys if branches(listed[key], root)]):
        first = f"{member(key, listed[key], True)} {following}"
        later = f"({member(key, listed[key], False)}){'' if key in required else '?'} {following}"
        leading = lark.rule(
            "leading", first if key in required or not leading else f"{first} | {leading}"
        )
        following = lark.rule("following", later)
    return leading


def constants(branch: Branch) -> list[bool | None]:
    """Return which of true, false and null the branch allows."""
    named = [constant for constant in (True, False, None) if type_of(constant) in branch["type"]]
    return [c for c in named if "enum" not in branch or any(c is value for value in branch["enum"])]


class ValueRules:
    """The rules for the values of one tool's arguments."""

    def __init__(self, lark: Lark, root: dict[str, Any], syntax: Parameters) -> None:
        self._lark, self._root, self._syntax = lark, root, syntax
        self._comma, self._colon = (",", ":") if syntax.has_own_quote else (", ", ": ")
        self._names: dict[str, str] = {}

    def value(self, node: Node) -> str:
        """Return the name of the rule for a schema's values."""
        if len(self._names) > _MAX_RULES:
            node = True
        if (key := json.dumps(node)) not in self._names:
            name = self._names[key] = f"value_{len(self._names)}"
            choices = [
                each for branch in branches(node, self._root) for each in self.choices(branch)
            ]
            self._lark.define(name, either(choices))
        return self._names[key]

    def choices(self, branch: Branch) -> Iterator[str]:
        """Yield the items for each kind of value that the branch allows."""
        types = branch["type"]
        if "string" in types:
            yield self._string(branch)
        for constant in constants(branch):
            yield from (json.dumps(spelt) for spelt in (json.dumps(constant), repr(constant)))
        if "enum" in branch:
            for value in branch["enum"]:
                if isinstance(value, list | dict):
                    yield self.value(of_constant(value))
                elif not isinstance(value, str | bool | None):
                    yield json.dumps(json.dumps(value))
            return
        if "integer" in types:
            bounds = {keyword: branch[keyword] for keyword in _BOUNDS if keyword in branch}
            number = {"type": "number" if "number" in types else "integer", **bounds}
            yield self._lark.rule("number", json_rule(number))
        if "array" in types:
            yield f'"[" {self._items(branch)} "]"'
        if "object" in types:
            some = members(
                self._lark, branch, self._root, self._member, sort=self._syntax.sorts_keys
            )
            if some and not branch.get("required"):
                some = f"({some})?"
            yield f'"{{" {some} "}}"'

    def _string(self, branch: Branch) -> str:
        if not self._syntax.has_own_quote:
            return quoted_string(self._lark, branch)
        quote = self._syntax.quote
        return f"{self._lark.literal(quote)} {raw_string(self._lark, branch, quote)}"

    def _items(self, branch: Branch) -> str:
        """Return what stands between an array's brackets."""
        fixed, rest = branch.get("prefixItems", []), branch.get("items", True)
        least, most = branch.get("minItems", 0), branch.get("maxItems")
        comma, further = json.dumps(self._comma), ""
        if not branches(rest, self._root):
            fixed = fixed[:most]
        elif most != 0:
            fixed = (fixed or [rest])[:most]
            counts = f"{max(least - len(fixed), 0)},{'' if most is None else most - len(fixed)}"
            further = f"({comma} {self.value(rest)}){{{counts}}}" if most != len(fixed) else ""
        for index, item in reversed(list(enumerate(fixed))):
            items = f"{comma if index else ''} {self.value(item)} {further}"
            further = items if index < least else f"({items})?"
        return further

    def _member(self, key: str | None, node: Node, leads: bool) -> str:
        if self._syntax.has_own_quote:
            name = f"/{ANY_KEY}/" if key is None else json.dumps(key)
        else:
            name = quoted_string(self._lark, {}) if key is None else either(quoted_constant(key))
        comma = "" if leads else json.dumps(self._comma)
        return f"{comma} {name} {json.dumps(self._colon)} {self.value(node)}"
