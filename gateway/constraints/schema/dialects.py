"""Respells the patterns of Go, Rust, Java and PCRE in JavaScript's syntax.

Kubernetes writes Go's, Pydantic takes Rust's, and many OpenAPI documents have Java's.
"""

import re
from dataclasses import dataclass, field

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
_ESCAPE = r"\\(?:[pPx]\{[^{}]*\}|[pP][A-Z]|.)"
_TOKEN = re.compile(
    r"(?P<flags>\(\?(?:[ims]+|[ims]*-[ims]+)\))"
    rf"|(?P<set>\[(?:{_POSIX_CLASS}|\\.|[^\]\\])*\])"
    r"|\[.*"  # A set that is never closed. Reading on in it would take quadratic time.
    rf"|\(\?P<|\{{[0-9]+(?:,[0-9]*)?\}}|{_ESCAPE}|.",
    re.DOTALL,
)
_MEMBER = re.compile(rf"({_POSIX_CLASS}|{_ESCAPE})(-?)", re.DOTALL)
_SHORTHAND = re.compile(r"\[:|\\[dDsSwWpP]")
_PLAIN = {r"\A": "^", r"\z": "$", r"\Z": "$", "(?P<": "(?<", "{": r"\{", "}": r"\}", "]": r"\]"}


@dataclass
class _Scope:
    """The flags that hold to the end of one group. In JavaScript, they need groups of their own."""

    flags: dict[str, bool] = field(default_factory=dict)
    open_groups: int = 0

    def set_flags(self, text: str) -> str:
        """Note flags such as `(?i-s)`, and return the opener of a group that has them."""
        on, _, off = text[2:-1].partition("-")
        self.flags |= dict.fromkeys(on, True) | dict.fromkeys(off, False)
        self.open_groups += 1
        return f"{text[:-1]}:"

    def close(self) -> str:
        closers = ")" * self.open_groups
        self.open_groups = 0
        return closers

    def reopen(self) -> str:
        """Return the opener of one group with all the flags so far, for the next alternative."""
        if not self.flags:
            return ""
        on = "".join(flag for flag, is_on in self.flags.items() if is_on)
        off = "".join(flag for flag, is_on in self.flags.items() if not is_on)
        return self.set_flags(f"(?{on}-{off})" if off else f"(?{on})")


def has_posix_class(pattern: str) -> bool:
    """Return whether a set holds a class such as `[:alpha:]`, which Python would misread."""
    sets = (token["set"] for token in _TOKEN.finditer(pattern) if token["set"])
    return any(re.search(_POSIX_CLASS, each[1:]) for each in sets)


def to_javascript(pattern: str) -> str:
    """Return the pattern with what only other languages have in JavaScript's Unicode syntax."""
    spelt: list[str] = []
    scopes = [_Scope()]
    for token in _TOKEN.finditer(pattern):
        text = token[0]
        if token["flags"]:
            spelt.append(scopes[-1].set_flags(text))
        elif token["set"]:
            spelt.append(f"[{_MEMBER.sub(_member, text[1:-1])}]")
        elif text == "|":
            spelt += [scopes[-1].close(), text, scopes[-1].reopen()]
        elif text == ")" and len(scopes) > 1:
            spelt += [scopes.pop().close(), text]
        else:
            if text.startswith("("):
                scopes.append(_Scope())
            spelt.append(_PLAIN.get(text) or _escape(text, in_set=False))
    return "".join(spelt) + scopes[-1].close()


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
        if in_set:
            return members
        return f"[^{members}]" if letter == "P" else f"[{members}]"
    try:
        regress.Regex(rf"\p{{{name}}}", "u")
    except regress.RegressError:
        name = f"Script={name}"
    return rf"\{letter}{{{name}}}"
