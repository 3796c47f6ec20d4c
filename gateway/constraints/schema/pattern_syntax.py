"""Parses a schema's pattern, and spells its characters in llguidance's dialect."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

_ESCAPE = r"\\(?:[pPu]\{[^{}]*\}|U[0-9a-fA-F]{8}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[a-zA-Z]|.)"
_TOKEN = re.compile(
    r"(?P<flags>\(\?[a-zA-Z]+\))"
    r"|(?P<reference>\\[1-9][0-9]*|\\k<\w+>|\(\?P=\w+\))"
    r"|(?P<opener>\((?:\?(?:<?[=!]|P?<\w+>|[a-zA-Z-]*:|>))?)"
    r"|(?P<repeat>[*+?]|\{(?:[0-9]+|[0-9]*,[0-9]*)\})\??"
    r"|(?P<set>\[\^?(?:\\.|[^\]\\])*\])"
    rf"|{_ESCAPE}|.",
    re.DOTALL,
)
_SHORTHAND = re.compile(r"\\(?:[dDsSwW]|[pP]\{[^{}]*\})")
_MEMBER = re.compile(
    rf"({_SHORTHAND.pattern})|({_ESCAPE}|.)(?:-(?!{_SHORTHAND.pattern})({_ESCAPE}|.))?", re.DOTALL
)
# Python's named and octal characters, comments, verbose mode, and sets that start with a bracket.
_UNREAD = re.compile(
    r"\\N|\\[0-9]{2}|\(\?#|\(\?[a-z]*x|\[\^?\][^\[]*\]"
    # Escapes that name no character, which JavaScript's older syntax reads as letters.
    r"|\\u\{(?!0*(?:10[0-9a-fA-F]{4}|[0-9a-fA-F]{1,5})\})|\\U(?!000|0010)[0-9a-fA-F]{8}"
)
_ANCHORS = {"^": "^", r"\A": "^", "$": "$", r"\Z": "$", r"\z": "$"}
_CONTROLS = dict(zip("0abtnvfr", "\0\a\b\t\n\v\f\r", strict=True))
_JAVASCRIPT = {"d": "0-9", "w": "0-9A-Za-z_", "s": r"\t-\r\p{Z}\x{feff}"}
_PYTHON = {"d": r"\p{Nd}", "w": r"\p{L}\p{N}_", "s": r"\s\x1c-\x1f"}
ANY = r"[\s\S]"


@dataclass(frozen=True)
class Char:
    """One character out of a set, which may differ between JavaScript and Python."""

    certain: str
    """The set of those that match in both."""
    possible: str
    """The set of those that match in either."""
    repeat: str = ""


@dataclass(frozen=True)
class PatternGroup:
    """Alternatives in parentheses. The opener tells a look-around from a plain group."""

    opener: str
    branches: list[list["Item"]] = field(default_factory=list)
    repeat: str = ""


@dataclass(frozen=True)
class Mark:
    """An anchor, a word boundary, a back-reference or flags."""

    text: str
    repeat: str = ""


Item = Char | PatternGroup | Mark
START, END, BOUNDARY, REFERENCE = Mark("^"), Mark("$"), Mark(r"\b"), Mark(r"\1")
DOT = Char(r"[^\n\r\x{2028}\x{2029}]", r"[^\n]")


def can_parse(pattern: str) -> bool:
    """Return whether `parse` knows all the syntax of a well-formed pattern."""
    return not _UNREAD.search(pattern)


def parse(pattern: str) -> list[list[Item]]:
    """Return the alternatives of a well-formed pattern."""
    return _branches(_TOKEN.finditer(pattern))


def _branches(tokens: Iterator[re.Match[str]]) -> list[list[Item]]:
    branches: list[list[Item]] = [[]]
    for token in tokens:
        items = branches[-1]
        if token[0] == ")":
            break
        if token[0] == "|":
            branches.append([])
        elif token["repeat"] and items and items[-1].repeat:
            items[-1] = PatternGroup("(?>", [[items[-1]]])  # A possessive repeat.
        elif token["repeat"] and items:
            items[-1] = replace(items[-1], repeat=token["repeat"].replace("{,", "{0,"))
        elif opener := token["opener"]:
            is_plain = opener == "(" or (opener.endswith(">") and opener != "(?>")
            items.append(PatternGroup("(?:" if is_plain else opener, _branches(tokens)))
        else:
            items.append(_leaf(token))
    return branches


def _leaf(token: re.Match[str]) -> Item:
    text = token[0]
    if token["flags"] or text in _ANCHORS:
        return Mark(_ANCHORS.get(text, text))
    if token["reference"]:
        return REFERENCE
    if text in (r"\b", r"\B"):
        return BOUNDARY
    if text == ".":
        return DOT
    if not token["set"]:
        return _char(text, negated=False)
    return _char(text[1:-1].removeprefix("^"), negated=text.startswith("[^"))


def _char(members: str, *, negated: bool) -> Char:
    javascript = _set(members, _JAVASCRIPT, negated=negated)
    python = _set(members, _PYTHON, negated=negated)
    if javascript == python:
        return Char(python, python)
    return Char(f"[{javascript}&&{python}]", f"[{javascript}{python}]")


def _set(members: str, shorthands: dict[str, str], *, negated: bool) -> str:
    def spell(member: re.Match[str]) -> str:
        shorthand, first, last = member.groups()
        if not shorthand:
            return _literal(first) + (f"-{_literal(last)}" if last else "")
        if (letter := shorthand[1]) in "pP":
            return str(shorthand)
        chars = shorthands[letter.lower()]
        return f"[^{chars}]" if letter.isupper() else f"[{chars}]"

    spelt = _MEMBER.sub(spell, members) if members else f"[^{ANY}]"
    return f"[^{spelt}]" if negated else f"[{spelt}]"


def _literal(text: str) -> str:
    """Return one character, plain or escaped, in a spelling that has no other meaning."""
    if len(text) > 2:
        code = ord(text[2]) % 32 if text[1] == "c" else int(text[2:].strip("{}"), 16)
    else:
        code = ord(_CONTROLS.get(text[1], text[1]) if len(text) == 2 else text)
    return chr(code) if chr(code).isalnum() else rf"\x{{{code:x}}}"
