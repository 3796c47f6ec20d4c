"""Translates a schema's pattern into patterns without look-around, all of which must match."""

import functools
import re
from dataclasses import dataclass, replace

from corral.gateway.constraints.json_patterns import safe_in_json
from corral.gateway.constraints.probing import means_unsatisfiable, schema_fault
from corral.gateway.constraints.schema import lookahead
from corral.gateway.constraints.schema.matching import readable
from corral.gateway.constraints.schema.pattern_syntax import (
    ANY,
    BOUNDARY,
    DOT,
    END,
    REFERENCE,
    START,
    Char,
    Item,
    PatternGroup,
    can_parse,
    parse,
)

_LOOK_AHEAD, _LOOK_BEHIND = ("(?=", "(?!"), ("(?<=", "(?<!")
_DOT_ALL = re.compile(r"\(\?[a-rt-z]*s[a-z]*[:)]")


@dataclass(frozen=True)
class Translation:
    """Patterns for llguidance. If they are looser, they match texts that the original does not."""

    patterns: tuple[str, ...]
    is_looser: bool


@functools.lru_cache(maxsize=1024)
def translate(pattern: str) -> Translation:
    """Return what llguidance can enforce of a well-formed pattern."""
    pattern = readable(pattern)
    if not can_parse(pattern):
        return Translation((), is_looser=True)
    translator = _Translator(has_dot_all=bool(_DOT_ALL.search(pattern)))
    translator.add_pattern(parse(pattern))
    return Translation(tuple(translator.patterns), translator.is_looser)


def literal(text: str) -> str:
    """Return a pattern for exactly these characters."""
    return "".join(char if char.isalnum() else f"\\U{ord(char):08x}" for char in text)


class _Translator:
    def __init__(self, *, has_dot_all: bool) -> None:
        self._has_dot_all = has_dot_all
        self.patterns: list[str] = []
        self.is_looser = False

    def add_pattern(self, branches: list[list[Item]]) -> None:
        if len(branches) == 1:
            branches = [self._take_look_aheads(_hoist_guard(branches[0]))]
        if not self._add(self._spell(branches, inner_anchors=True)):
            # llguidance takes anchors only at the edges.
            self._add(self._spell(branches, inner_anchors=False))

    def _take_look_aheads(self, items: list[Item]) -> list[Item]:
        """Add a pattern for each look-ahead at the start, and return the other items."""
        length = next((at for at, item in enumerate(items) if not _is_opening(item)), len(items))
        start: list[Item] = [START] if START in items[:length] else []
        for item in items[:length]:
            if not isinstance(item, PatternGroup):
                continue
            # Without an anchor, nothing makes the patterns match at the same place.
            self.is_looser |= not start
            if item.opener == "(?=":
                body = (
                    item.branches[0] if len(item.branches) == 1 else [replace(item, opener="(?:")]
                )
                self.add_pattern([start + body])
            elif start:
                for pattern in lookahead.avoiding(item.branches):
                    self._add(pattern)
        return start + items[length:]

    def _add(self, pattern: str | None) -> bool:
        """Keep the pattern if llguidance takes it. Return whether it does."""
        if pattern is not None:
            fault = schema_fault({"type": "string", "pattern": pattern})
            if not fault or means_unsatisfiable(fault):
                self.patterns.append(safe_in_json(pattern))
                return True
        self.is_looser = True
        return False

    def _spell(self, branches: list[list[Item]], *, inner_anchors: bool) -> str:
        return "|".join(
            "".join(self._spell_item(item, inner_anchors=inner_anchors) for item in branch)
            for branch in branches
        )

    def _spell_item(self, item: Item, *, inner_anchors: bool) -> str:
        if isinstance(item, Char):
            # Only a plain dot obeys the flag that lets it match a line break.
            is_plain = self._has_dot_all and item.certain == DOT.certain
            return ("." if is_plain else item.certain) + item.repeat
        if isinstance(item, PatternGroup) and item.opener not in _LOOK_AHEAD + _LOOK_BEHIND:
            self.is_looser |= item.opener == "(?>"
            branches = [
                [each for each in branch if inner_anchors or each not in (START, END)]
                for branch in item.branches
            ]
            inside = self._spell(branches, inner_anchors=inner_anchors)
            return f"{item.opener.replace('>', ':')}{inside}){item.repeat}"
        if isinstance(item, PatternGroup) or item.text in (BOUNDARY.text, REFERENCE.text):
            self.is_looser = True
            return f"{ANY}*" if replace(item, repeat="") == REFERENCE else ""
        return item.text + item.repeat


def _is_opening(item: Item) -> bool:
    is_look_ahead = isinstance(item, PatternGroup) and item.opener in _LOOK_AHEAD
    return item == START or (is_look_ahead and not item.repeat)


def _hoist_guard(items: list[Item]) -> list[Item]:
    """Respell `^((?!x).)*$`, the idiom for a text without x, as `^(?!.*x).*$`."""
    match items:
        case [
            start,
            PatternGroup(
                "(?:",
                [[PatternGroup("(?!", guards, ""), Char(repeat="") as char]],
                "*" | "+" as repeat,
            ),
            end,
        ] if (start, end) == (START, END) and not any(START in guard for guard in guards):
            anywhere = PatternGroup("(?!", [[replace(DOT, repeat="*"), *guard] for guard in guards])
            return [START, anywhere, replace(char, repeat=repeat), END]
    return items
