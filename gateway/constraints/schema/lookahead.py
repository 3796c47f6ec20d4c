"""Turns the usual negative look-aheads at the start of a pattern into plain patterns."""

import re
from dataclasses import replace

from corral.gateway.constraints.schema.pattern_syntax import (
    ANY,
    DOT,
    END,
    START,
    Char,
    Item,
    PatternGroup,
    parse,
)

_MAX_BRANCHES = 64
# The pattern that avoids a text grows with the square of its length.
_MAX_ITEMS = 256
_COUNT = re.compile(r"\{([0-9]{1,2})\}")
_SKIPS = (replace(DOT, repeat="*"), *parse(r"[\s\S]*")[0], *parse("[^]*")[0])


def avoiding(branches: list[list[Item]]) -> list[str | None]:
    """Return patterns that together match only texts which start with none of the branches.

    A branch that has no such pattern here gives None.
    """
    flat = [each for branch in branches for each in _flatten(branch)]
    return [_avoid(branch) for branch in flat] if len(flat) <= _MAX_BRANCHES else [None]


def _flatten(branch: list[Item]) -> list[list[Item]]:
    """Multiply out a branch's groups and fixed repeats, as far as they stay few."""
    flat: list[list[Item]] = [[]]
    for item in branch:
        options = [[item]]
        if isinstance(item, PatternGroup) and item.opener == "(?:" and not item.repeat:
            options = [each for inner in item.branches for each in _flatten(inner)]
        elif count := _COUNT.fullmatch(item.repeat):
            options = [[replace(item, repeat="")] * int(count[1])]
        if len(flat) * len(options) > _MAX_BRANCHES or len(flat[0]) > _MAX_ITEMS:
            return [branch]
        flat = [head + tail for head in flat for tail in options]
    return flat


def _avoid(items: list[Item]) -> str | None:
    if len(items) > _MAX_ITEMS:
        return None
    if items[:1] == [START]:
        items = items[1:]
    anywhere = bool(items) and items[0] in _SKIPS
    at_end = items[-1:] == [END]
    items = items[anywhere : len(items) - at_end]
    if items and items[-1] in _SKIPS:
        items, at_end = items[:-1], False
    match items:
        case [Char(possible=only, repeat="*")] if at_end and not anywhere:
            return f"[^{only}]"
        case [Char(possible=only, repeat="+")] if at_end and not anywhere:
            return f"^$|[^{only}]"
    sets = [item.possible for item in items if isinstance(item, Char) and not item.repeat]
    if len(sets) < len(items) or (not sets and (anywhere or not at_end)):
        return None
    if not anywhere:
        return _not_starting_with(sets, or_longer=at_end)
    return _not_ending_with(sets) if at_end else _not_containing(sets)


def _not_starting_with(sets: list[str], *, or_longer: bool) -> str:
    """The text ends early or differs at some place. With `or_longer`, it may also go on."""
    options = [f"{''.join(sets[:at])}(?:$|[^{sets[at]}])" for at in range(len(sets))]
    if or_longer:
        options.append("".join(sets) + ANY)
    return f"^(?:{'|'.join(options)})"


def _not_ending_with(sets: list[str]) -> str:
    options = [f"(?:^|[^{sets[at]}]){''.join(sets[at + 1 :])}" for at in range(len(sets))]
    return f"(?:{'|'.join(options)})$"


def _not_containing(sets: list[str]) -> str | None:
    match sets:
        case [only]:
            return f"^[^{only}]*$"
        case [first, second]:
            run = f"{first}[{first}--{second}]*"
            return f"^(?:[^{first}]|{run}[^{first}{second}])*(?:{run})?$"
    return None
