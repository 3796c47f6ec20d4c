"""The kinds of constraint on a text, and the messages about them to and from a compiler process.

Each message is one line of JSON.
"""

from typing import Any

from msgspec import Struct

from corral.model.replies.formats import Parameters


class _Part(Struct, frozen=True, tag=True):
    param: str
    """Where in the request it stands."""


class Choice(_Part, frozen=True):
    """The text must be one of the options."""

    options: list[str]
    case_sensitive: bool = True

    @property
    def is_dictation(self) -> bool:
        """A choice of one only dictates what the model says, which is then read like any output."""
        return len(self.options) == 1


class Regex(_Part, frozen=True):
    """The text must match a Python regular expression."""

    pattern: str


class Schema(_Part, frozen=True):
    """The text must be JSON that is valid under a JSON Schema."""

    schema: dict[str, Any]
    may_be_compact: bool = False
    """Whether the spaces after commas and colons may be left out."""


class Grammar(_Part, frozen=True):
    """The text must follow a grammar, written in Lark or GBNF."""

    text: str


class Arguments(_Part, frozen=True):
    """The text must be a call's parameters in a model's own syntax, valid under a JSON Schema."""

    schema: dict[str, Any]
    syntax: Parameters
    call_ends: list[str]
    """What may follow the last parameter."""
    marker_ids: dict[str, int]
    keys: list[str] = []
    """The tool's own keys, where `schema` allows any and so lists none."""


class TextInput(_Part, frozen=True):
    """The text must be arguments whose only value is a string that meets a constraint."""

    arguments: Schema | Arguments
    key: str
    constraint: Regex | Grammar


class TextCheck(_Part, frozen=True):
    """What is left of a `TextInput` to check: that its string is a sentence of this Lark."""

    key: str
    lark: str


Part = Choice | Regex | Schema | Grammar | Arguments | TextInput
Criterion = Schema | TextCheck
"""What a finished value is checked against."""


class Recipe(Struct, frozen=True, tag=True):
    """Our own Lark grammar for the whole answer, which names the client's parts as `@name`."""

    outline: str
    parts: dict[str, Part]


class Check(Struct, frozen=True, tag=True):
    """Asks whether a finished JSON text meets the whole of its constraint."""

    criterion: Criterion
    text: str


Question = Recipe | Check


class Compiled(Struct, frozen=True, tag=True):
    """A recipe's grammar for llguidance, and what that leaves out."""

    grammar: str
    checked: list[Criterion]
    """The constraints that the grammar does not enforce whole, whose values need a `Check`."""
    ignored: list[str]
    """The places in the request of annotations that might be taken for constraints."""


class CompilerRefusal(Struct, frozen=True, tag=True):
    """Why a recipe has no grammar, and in which field."""

    error: str
    param: str | None


class Checked(Struct, frozen=True, tag=True):
    """How the text breaks its constraint, or "" if it is valid."""

    violation: str


Verdict = Compiled | CompilerRefusal | Checked
