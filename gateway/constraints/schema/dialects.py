"""Respells the patterns of Go, Rust, Java and PCRE in JavaScript's syntax.

Kubernetes writes Go's, Pydantic takes Rust's, and many OpenAPI documents have Java's.
"""

import re

import regress

_POSIX = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t\x20",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": r"\x20-~",
    "punct": r"!-/:-@\x5b-`\x7b-~",
    "space": r"\t-\r\x20",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_POSIX_CLASS = rf"\[:(?:{'|'.join(_POSIX)}):\]"
_ESCAPE = r"\\(?:[pPx]\{[^}]*\}|[pP][A-Z]|.)"
_TOKEN = re.compile(
    r"(?P<flags>\(\?(?:[ims]+|[ims]*-[ims]+)\))"
    rf"|(?P<set>\[(?:{_POSIX_CLASS}|\\.|[^\]\\])*\])"
    rf"|\(\?P<|\{{[0-9]+,?[0-9]*\}}|{_ESCAPE}|.",
    re.DOTALL,
)
_MEMBER = re.compile(rf"({_POSIX_CLASS}|{_ESCAPE})(-?)", re.DOTALL)
_SHORTHAND = re.compile(r"\[:|\\[dDsSwWpP]")
_PLAIN = {r"\A": "^", r"\z": "$", r"\Z": "$", "(?P<": "(?<", "{": r"\{", "}": r"\}", "]": r"\]"}


def has_posix_class(pattern: str) -> bool:
    """Return whether a set holds a class such as `[:alpha:]`, which Python would misread."""
    sets = (token["set"] for token in _TOKEN.finditer(pattern) if token["set"])
    return any(re.search(_POSIX_CLASS, each[1:]) for each in sets)


def to_javascript(pattern: str) -> str:
    """Return the pattern with what only other languages have in JavaScript's Unicode syntax."""
    spelt: list[str] = []
    # Flags hold to the end of their group. These are the ones of each group that is open.
    scopes: list[list[str]] = [[]]
    for token in _TOKEN.finditer(pattern):
        text = token[0]
        if token["flags"]:
            scopes[-1].append(f"{text[:-1]}:")
            spelt.append(scopes[-1][-1])
        elif token["set"]:
            spelt.append(f"[{_MEMBER.sub(_member, text[1:-1])}]")
        elif text == "|":
            spelt += [")" * len(scopes[-1]), text, *scopes[-1]]
        elif text == ")" and len(scopes) > 1:
            spelt += [")" * len(scopes.pop()), text]
        else:
            scopes += [[]] if text.startswith("(") else []
            spelt.append(_PLAIN.get(text) or _escape(text, in_set=False))
    return "".join(spelt) + ")" * len(scopes[-1])


def _member(match: re.Match[str]) -> str:
    text, dash = match.groups()
    spelt = _POSIX[text[2:-2]] if text.startswith("[:") else _escape(text, in_set=True)
    # A dash after a class of characters begins no range.
    return spelt + (r"\-" if dash and _SHORTHAND.match(text) else dash)


def _escape(text: str, *, in_set: bool) -> str:
    """Respell a token if it is an escape that JavaScript lacks."""
    if len(text) < 2 or text[0] != "\\":
        return text
    letter, name = text[1], text[2:].strip("{}")
    if letter == "x" and name:
        return rf"\u{{{name}}}"
    if letter not in "pP" or not name:
        return text if letter.isalnum() else rf"\u{{{ord(letter):x}}}"
    if (members := _POSIX.get(name.lower())) and (letter == "p" or not in_set):
        return members if in_set else f"[{'^' * (letter == 'P')}{members}]"
    try:
        regress.Regex(rf"\p{{{name}}}", "u")
    except regress.RegressError:
        name = f"Script={name}"
    return rf"\{letter}{{{name}}}"
