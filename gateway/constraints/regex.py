"""Translates Python's regexes to llguidance's dialect, so that the output matches in `re`."""

import re

_WORD, _SPACE = r"\p{L}\p{N}_", r"\s\x1c-\x1f"
_ESCAPES = {
    r"\w": f"[{_WORD}]",
    r"\W": f"[^{_WORD}]",
    r"\s": f"[{_SPACE}]",
    r"\S": f"[^{_SPACE}]",
    r"\Z": r"\z",
    r"\<": "<",
    r"\>": ">",
}
# A pattern that asks for a digit gets only ASCII ones, and one that forbids digits forbids those of
# every script: nobody wants a Thai digit in either case.
_WANTED = _ESCAPES | {r"\d": "[0-9]", r"\D": r"\P{Nd}"}
_FORBIDDEN = _ESCAPES | {r"\d": r"\p{Nd}", r"\D": "[^0-9]"}
_TOKEN = re.compile(
    r"\\[pPx]\{\w+\}|\\.|\[(\^?)(\]?(?:\\.|[^\]\\])*+)\]"
    r"|\[.*"  # A set that is never closed. Reading on in it would take quadratic time.
    r"|(?P<repeat>[*+?]|\{(?:\d+|\d*,\d*)\})(?P<greed>[+?]?)|[{}]",
    re.DOTALL,
)
# Inside a set, Rust gives these a meaning and Python does not.
_SET_TOKEN = re.compile(r"\\.|[\[\]&~]", re.DOTALL)


def translate(pattern: str) -> str:
    def in_pattern(token: re.Match[str]) -> str:
        if token["greed"] == "+":
            raise ValueError(f"the possessive {token[0]} is not supported")
        if token["repeat"]:
            return token[0].replace("{,", "{0,")
        if token[0] in "{}":
            return f"\\{token[0]}"
        if token[2] is None:
            return _WANTED.get(token[0], token[0])
        escapes = _FORBIDDEN if token[1] else _WANTED
        members = _SET_TOKEN.sub(
            lambda m: escapes.get(m[0], m[0]) if len(m[0]) == 2 else f"\\{m[0]}", token[2]
        )
        return f"[{token[1]}{members}]"

    return _TOKEN.sub(in_pattern, pattern)


def any_case(text: str) -> str:
    """Return a pattern that matches the text in any case.

    It does not use `(?i)`, which also takes the Kelvin sign for a K.
    """
    spellings = (
        {c for c in (char, char.lower(), char.upper()) if c.lower() == char.lower()}
        for char in text
    )
    return "".join(
        "[" + "".join(f"\\x{{{ord(c):x}}}" for c in sorted(cases) if len(c) == 1) + "]"
        for cases in spellings
    )
