"""Writes the grammar of a call's parameters, each a key and a value between markers."""

import json
import re
from collections.abc import Iterator
from typing import Any

from corral.gateway.constraints.arguments.branches import Branch, Node, branches
from corral.gateway.constraints.arguments.strings import is_free, quoted_string, raw_string
from corral.gateway.constraints.arguments.values import ValueRules, constants, members
from corral.gateway.constraints.lark import ANY_KEY, Lark, either, escape
from corral.gateway.constraints.parts import Arguments
from corral.gateway.constraints.probing import json_rule
from corral.model.replies.formats import KEY


def arguments_lark(part: Arguments, schema: dict[str, Any]) -> str:
    """Return the grammar of a tool's arguments, given their schema as rewritten for llguidance."""
    lark = Lark(part.marker_ids)
    rules = _ParameterRules(lark, part, schema)
    syntax = part.syntax
    choices = []
    for branch in branches(schema, schema):
        if some := members(lark, branch, schema, rules.parameter, sort=syntax.sorts_keys):
            choices.append(f"{some} {lark.literal(syntax.after)}")
        if not branch.get("required"):
            choices.append(lark.literal(syntax.empty) or '""')
    return lark.text(either(choices))


class _ParameterRules:
    def __init__(self, lark: Lark, part: Arguments, root: dict[str, Any]) -> None:
        self._lark, self._syntax, self._root = lark, part.syntax, root
        self._call_ends = part.call_ends
        self._odd_keys = [key for key in part.keys if not re.fullmatch(ANY_KEY, key)]
        self._values = ValueRules(lark, root, part.syntax)

    def parameter(self, key: str | None, node: Node, leads: bool) -> str:
        """Return the items for a parameter with this key, or with any."""
        lark, syntax = self._lark, self._syntax
        lead = syntax.before if leads else syntax.between
        # llguidance's lexer never goes back, so a lexeme must reach as far as it can be mistaken
        # for more of the string before it.
        layout, lead = ("", lead) if lead.strip() else (lead, "")

        def head(opener: str) -> str:
            text = lead + syntax.key + opener
            if key is not None:
                return lark.literal(text, {KEY: key})
            odd = [lark.literal(text, {KEY: each}) for each in self._odd_keys]
            return either([lark.with_any_key(text), *odd])

        choices = [f"{head(opener)} {value}" for opener, value in self._values_of(node)]
        return f"{lark.literal(layout)} {either(choices)}"

    def _values_of(self, node: Node) -> Iterator[tuple[str, str]]:
        """Yield each opener that the value may have, and the items for it and its closer."""
        lark, syntax = self._lark, self._syntax
        options = branches(node, self._root)
        strings = [branch for branch in options if "string" in branch["type"]]
        if strings and syntax.string:
            choices = [self._raw_string(branch, syntax.string.closer) for branch in strings]
            yield syntax.string.opener, either(choices)
            # With no type in its markers, any value is also such a string.
            if syntax.string in syntax.others and any(map(is_free, strings)):
                return
        choices = [] if syntax.string else [quoted_string(lark, branch) for branch in strings]
        if choices := choices + self._other_values(node, options):
            for markers in syntax.others:
                yield markers.opener, f"{either(choices)} {lark.literal(markers.closer)}"

    def _other_values(self, node: Node, options: list[Branch]) -> list[str]:
        """Return the items for the values that are not strings."""
        others = [branch | {"type": branch["type"] - {"string"}} for branch in options]
        if self._syntax.quote != '"':
            return [choice for branch in others for choice in self._values.choices(branch)]
        if not (types := sorted({name for branch in others for name in branch["type"]})):
            return []
        schema = {"allOf": [node, {"type": types}]}
        if "$ref" in json.dumps(node):
            schema["$defs"] = self._root["$defs"]
        # Jinja prints a constant as Python does.
        in_python = [json.dumps(repr(each)) for branch in others for each in constants(branch)]
        return [self._lark.rule("json", json_rule(schema)), *in_python]

    def _raw_string(self, branch: Branch, closer: str) -> str:
        """Return the items for a string, which may hold its closer where the parser can tell."""
        lark, syntax, ends = self._lark, self._syntax, self._call_ends
        core = closer.strip()
        before_key = syntax.key.partition(KEY)[0]
        if len(core) == 1:
            before, after = syntax.between + before_key, syntax.others[0].opener
            next_key = escape(before) + ANY_KEY + escape(after)
            follows = [next_key, *(escape(lark.before_token(end)[0][:3]) for end in ends)]
            return raw_string(lark, branch, closer, follows)
        # A model that would end its call too early is then led to the next parameter.
        follows = [syntax.between + before_key[:1], *(syntax.after + end[:1] for end in ends)]
        string = raw_string(lark, branch, closer, list(map(escape, follows)))
        if not is_free(branch) or lark.has_token(core):
            return string
        return f"{string} ({lark.literal(syntax.between)} {lark.literal(core)})*"
