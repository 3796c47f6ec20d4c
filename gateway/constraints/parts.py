"""What a client can demand of a text."""

from typing import Any

from msgspec import Struct


class _Part(Struct, frozen=True, tag=True):
    param: str
    """Where in the request it stands."""


class Choice(_Part, frozen=True):
    options: list[str]
    case_sensitive: bool = True


class Regex(_Part, frozen=True):
    pattern: str


class Schema(_Part, frozen=True):
    schema: dict[str, Any]


class Grammar(_Part, frozen=True):
    """In Lark or GBNF."""

    text: str


Part = Choice | Regex | Schema | Grammar


class Recipe(Struct, frozen=True):
    """Our own Lark grammar for the whole answer, which names the client's parts as `@name`."""

    outline: str
    parts: dict[str, Part]
