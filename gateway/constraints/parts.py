"""The kinds of constraint that a client can put on a text."""

from typing import Any

from msgspec import Struct


class _Part(Struct, frozen=True, tag=True):
    param: str
    """Where in the request it stands."""


class Choice(_Part, frozen=True):
    """The text must be one of the options."""

    options: list[str]
    case_sensitive: bool = True


class Regex(_Part, frozen=True):
    """The text must match a Python regular expression."""

    pattern: str


class Schema(_Part, frozen=True):
    """The text must be JSON that is valid under a JSON Schema."""

    schema: dict[str, Any]


class Grammar(_Part, frozen=True):
    """The text must follow a grammar, written in Lark or GBNF."""

    text: str


Part = Choice | Regex | Schema | Grammar


class Recipe(Struct, frozen=True, tag=True):
    """Our own Lark grammar for the whole answer, which names the client's parts as `@name`."""

    outline: str
    parts: dict[str, Part]
