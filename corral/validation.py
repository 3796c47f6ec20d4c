"""Picks, from pydantic's many errors for one input, the one to tell a person."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import ErrorDetails

Location = tuple[str | int, ...]
Kind = Literal["unknown", "missing", "inconsistent", "invalid"]

_KINDS: dict[str, Kind] = {
    "extra_forbidden": "unknown",
    "missing": "missing",
    "value_error": "inconsistent",
}


@dataclass(frozen=True)
class Fault:
    """What is wrong at one place of an input."""

    kind: Kind
    """`inconsistent` is the finding of a validator of ours, and `invalid` that of a type."""
    location: Location
    value: Any
    problems: list[str]
    """Phrases that follow "should", one for each member of a union; or a validator's message."""


def main_fault(data: Any, errors: Sequence[ErrorDetails], mapping: str) -> Fault:
    """Return the fault to report. `mapping` is the input format's word for one, with its article.

    A union fails once for each of its members. The one that got furthest was the one meant.
    """
    located = [(_location(data, error), error) for error in errors[:1000]]
    # A misspelt key also makes the right one missing, and is the better thing to be told.
    located = [entry for entry in located if _kind(entry[1]) == "unknown"] or [
        entry for entry in located if entry[0][:1] == located[0][0][:1]
    ]
    location, error = max(located, key=lambda entry: _progress(*entry))
    kind = _kind(error)
    problems = (_problem(e, mapping) for at, e in located if at == location and _kind(e) == kind)
    return Fault(kind, location, error["input"], list(dict.fromkeys(problems)))


def _kind(error: ErrorDetails) -> Kind:
    return _KINDS.get(error["type"], "invalid")


def _progress(location: Location, error: ErrorDetails) -> tuple[int, bool, int]:
    """Rank an error by how far validation got before it."""
    last_index = location[-1] if location and isinstance(location[-1], int) else 0
    return len(location), _kind(error) == "inconsistent", last_index


def _problem(error: ErrorDetails, mapping: str) -> str:
    if error["type"] == "value_error":
        return error["msg"].removeprefix("Value error, ")
    if error["type"] == "model_type":
        return f"be {mapping}"
    message = error["msg"].replace(" after validation", "")
    return message.partition(" should ")[2] or message


def _location(data: Any, error: ErrorDetails) -> Location:
    """Return the error's location without the names of union members, which pydantic mixes in."""
    location = []
    for key in error["loc"]:
        if (isinstance(data, dict) and key in data) or (
            isinstance(data, list) and isinstance(key, int)
        ):
            location.append(key)
            data = data[key]  # type: ignore[index]
    if error["type"] == "missing" and location[-1:] != [error["loc"][-1]]:
        location.append(error["loc"][-1])
    return tuple(location)


def field_name(location: Sequence[str | int]) -> str:
    """Return a location as a request's field, such as `messages[0].content`."""
    steps = (f"[{key}]" if isinstance(key, int) else f".{key[:100]}" for key in location)
    return "".join(steps).removeprefix(".")
