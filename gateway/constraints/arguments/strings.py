"""Writes the grammar of a string: between markers as it stands, or in quotes with escapes."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence

from llguidance import regex_to_lark

from corral.gateway.constraints.arguments.branches import Branch
from corral.gateway.constraints.lark import ANYTHING, Lark, either, escape

_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"[A-Za-z0-9]+(-+[A-Za-z0-9]+)*(\.[A-Za-z0-9]+(-+[A-Za-z0-9]+)*)*"
# llguidance has these only for JSON. They lead the model, and the check has the last word.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": "P([0-9]+[YMWD])*(T([0-9]+[HMS])+)?",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "[0-9A-Fa-f:.]{2,45}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[A-Za-z0-9_.~:/?#@!$&()*+,;=%\[\]-]*",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_ESCAPE = r"""\\(["'\\bfnrt]|x[0-9a-f]{2}|u[0-9a-cef][0-9a-f]{3}|U00(0[1-9a-f]|10)[0-9a-f]{4})"""
_PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?s?:|.", re.DOTALL)


def is_free(branch: Branch) -> bool:
    """Return whether the branch allows any string that is long enough."""
    return not (branch.get("patterns") or branch.keys() & {"enum", "format", "maxLength"})


def raw_string(lark: Lark, branch: Branch, closer: str, follows: Sequence[str] = ()) -> str:
    """Return the items for a string without escapes, and its closer.

    With `follows`, a free string or one with a pattern goes on past its closer, unless one of those
    regexes matches next.
    """
    if "enum" in branch:
        return f"{either(list(map(json.dumps, _constants(branch))))} {lark.literal(closer)}"
    core = closer.strip()
    if is_free(branch):
        first = lark.through(core, f"/(?s:.{{{branch.get('minLength', 0)},}})/")
        if lark.has_token(core) or not follows:
            return first
        more = f"/{ANYTHING}{escape(core)}/ & ~/({'|'.join(follows)}){ANYTHING}/"
        return f"{first} {lark.rule('text', more, lazy=True)}*"
    conditions = [*_conditions(branch), f"/(?s:.{_lengths(branch)})/"]
    plain, rest = lark.before_token(closer)
    if follows and branch.get("patterns") and not rest:
        # Only the pattern tells a closer inside the string, as in a patch of XML, from its end.
        conditions.append(f"~/{ANYTHING}{escape(core)}({'|'.join(follows)}){ANYTHING}/")
        return lark.rule("text", f"({' & '.join(conditions)}) {json.dumps(closer)}", lazy=True)
    if not lark.has_token(core):
        conditions.append(f"~/{ANYTHING}{escape(core)}{ANYTHING}/")
    text = lark.rule("TEXT", f"({' & '.join(conditions)}) {json.dumps(plain)}")
    return f"{text} {lark.literal(rest)}"


def quoted_string(lark: Lark, branch: Branch) -> str:
    """Return the items for a string in either of Python's quotes."""
    if "enum" in branch:
        return either([each for value in _constants(branch) for each in quoted_constant(value)])
    choices = []
    for quote in "\"'":
        conditions = list(_conditions(branch))
        # A pattern is about the characters, so it cannot be matched against their escapes.
        character = rf"[^{quote}\\\n]" if conditions else rf"([^{quote}\\\n]|{_ESCAPE})"
        content = " & ".join([*conditions, f"/{character}{_lengths(branch)}/"])
        choices.append(lark.rule("TEXT", f"{json.dumps(quote)} ({content}) {json.dumps(quote)}"))
    return either(choices)


def quoted_constant(text: str) -> list[str]:
    """Return the items for a text as JSON writes it, and as Python does."""
    return [json.dumps(spelt) for spelt in (json.dumps(text, ensure_ascii=False), repr(text))]


def _constants(branch: Branch) -> list[str]:
    return [value for value in branch["enum"] if isinstance(value, str)]


def _lengths(branch: Branch) -> str:
    return f"{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}}"


def _conditions(branch: Branch) -> Iterator[str]:
    regexes = list(filter(None, map(_whole_match, branch.get("patterns", ()))))
    if branch.get("format") in _FORMATS:
        regexes.append(_FORMATS[branch["format"]])
    return (f"/{regex_to_lark(regex, '')}/" for regex in regexes)


def _whole_match(pattern: str) -> str | None:
    """Return a regex for the whole texts in which the pattern is found, if its anchors allow."""
    tokens = _unanchored(_unanchored(_PATTERN_TOKEN.findall(pattern), "$"), "^")
    return None if "^" in tokens or "$" in tokens else "".join(tokens)


def _unanchored(tokens: list[str], anchor: str) -> list[str]:
    """Remove the anchor from each alternative, or let any text come there if it has none."""
    # Read from the anchor's end, so that one loop serves both.
    step = 1 if anchor == "^" else -1
    result: list[str] = []
    for given in _alternatives(tokens[::step], step):
        first, *rest = given or [""]
        depths = itertools.accumulate(_depth_change(token) * step for token in rest)
        end = next((at for at, depth in enumerate(depths) if depth < 0), len(rest))
        is_repeated = step == 1 and rest[end + 1 : end + 2] in (["*"], ["+"], ["?"], ["{"])
        if first == anchor:
            alternative = rest
        elif _depth_change(first) == step and anchor in rest[:end] and not is_repeated:
            alternative = [first, *_unanchored(rest[:end][::step], anchor)[::step], *rest[end:]]
        else:
            alternative = [ANYTHING, first, *rest]
        result += ["|", *alternative]
    return result[1:][::step]


def _alternatives(tokens: list[str], step: int) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += _depth_change(token) * step
        if token == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    return alternatives


def _depth_change(token: str) -> int:
    return (token in ("(", "(?:", "(?s:")) - (token == ")")
