"""Turns a client's Lark grammar into one regex, which can stand inside a call's quoted string.

A grammar cannot: llguidance's lexer never goes back, so it loses its way between two escapes.
This is the only file that uses the `lark` package, whose loader is not public.
"""

import json
from collections.abc import Iterator
from typing import Any

from lark.exceptions import LarkError
from lark.load_grammar import load_grammar

from corral.gateway.constraints.lark import ANYTHING, escape
from corral.gateway.constraints.regex import translate

_DEPTHS = (16, 8, 4, 3, 2, 1)
_MAX_CHARS = 50_000
# The inside of Lark's ESCAPED_STRING ends by looking behind, which llguidance cannot.
_LOOK_BEHIND = r"(?:(?<!\\)(\\\\)*?)"
_INSIDE_OF_STRING = r'(?:\\.|[^"\\])*'


class _TooBig(Exception):
    pass


def regexes(grammar: str) -> Iterator[tuple[str, bool]]:
    """Yield regexes that match all of a grammar's sentences, the tightest first.

    Each comes with whether it is exact. It is not if it takes any text in place of a rule that is
    nested in itself too deeply.
    """
    try:
        loaded, _ = load_grammar(grammar, "<request>", [], False)  # type: ignore[no-untyped-call]
        for depth in _DEPTHS:
            try:
                writer = _RegexWriter(loaded, depth)
                yield writer.rule("start"), writer.is_exact
            except _TooBig:
                continue
            if writer.is_exact:
                return
    except (LarkError, ValueError, RecursionError):  # It has one of llguidance's extensions.
        return


class _RegexWriter:
    """Writes the trees of a loaded grammar as regexes."""

    def __init__(self, grammar: Any, depth: int) -> None:
        self._rules = {str(name): tree for name, _, tree, _ in grammar.rule_defs}
        self._terminals = {str(name): tree for name, (tree, _) in grammar.term_defs}
        self._depth = depth
        self._open_rules: list[str] = []
        self.is_exact = True
        ignored = "|".join(self._terminal(name) for name in grammar.ignore)
        self._gap = ignored and f"(?:{ignored})*"

    def rule(self, name: str) -> str:
        if self._open_rules.count(name) >= self._depth:
            self.is_exact = False
            return ANYTHING
        self._open_rules.append(name)
        firsts, repeats = [], []
        for choice in self._rules[name].children:
            items = (choice.children[0] if choice.data == "alias" else choice).children
            # A rule that starts with itself is a repetition.
            if items and items[0].data == "value" and _name_of(items[0].children[0]) == name:
                repeats.append(self._sequence(items[1:], self._gap))
            else:
                firsts.append(self._sequence(items, self._gap))
        self._open_rules.pop()
        return _any_of(firsts) + (f"{_any_of(repeats)}*" if repeats else "")

    def _terminal(self, name: str) -> str:
        return self._tree(self._terminals[name], "")

    def _sequence(self, items: list[Any], gap: str) -> str:
        parts = [self._tree(item, gap) for item in items]
        return _INSIDE_OF_STRING if _LOOK_BEHIND in parts else _bounded("".join(parts))

    def _tree(self, tree: Any, gap: str) -> str:
        """Return the regex of a part of a definition. `gap` is what may follow each terminal."""
        match tree.data, tree.children:
            case "expansions", choices:
                return _any_of([self._tree(choice, gap) for choice in choices])
            case "expansion", items:
                return self._sequence(items, gap)
            case "maybe", [inner]:
                return f"(?:{self._tree(inner, gap)})?"
            case "expr", [inner, operator, *counts]:
                repeat = f"{{{','.join(counts)}}}" if counts else operator
                return f"(?:{self._tree(inner, gap)}){repeat}"
            case "value", [value]:
                if (name := _name_of(value)) is None:
                    return self._tree(value, gap)
                return self._terminal(name) + gap if value.is_term else self.rule(name)
            case "range", [first, last]:
                return f"[{escape(json.loads(first))}-{escape(json.loads(last))}]{gap}"
            case "literal", [literal]:
                body, delimiter, flags = literal[1:].rpartition(literal[0])
                regex = translate(body) if delimiter == "/" else escape(json.loads(f'"{body}"'))
                return f"(?{flags}:{regex}){gap}"
        raise ValueError(tree.data)


def _name_of(value: Any) -> str | None:
    """Return the name of the rule or terminal that a value refers to, if it is a reference."""
    return getattr(value, "name", None)


def _any_of(choices: list[str]) -> str:
    return _bounded(f"(?:{'|'.join(choices)})")


def _bounded(regex: str) -> str:
    if len(regex) > _MAX_CHARS:
        raise _TooBig
    return regex
