"""What the gateway asks of a compiler process, and what it answers. Each is one line of JSON."""

from msgspec import Struct

from corral.gateway.constraints.parts import Criterion, Recipe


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
