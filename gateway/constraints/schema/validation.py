"""Checks a finished value against the whole of its schema."""

import json
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from corral.errors import first_line, quote
from corral.gateway.constraints.schema import formats
from corral.gateway.constraints.schema.document import SchemaDocument
from corral.gateway.constraints.schema.matching import matches
from corral.gateway.constraints.schema.vocabulary import Keywords, Node

_Errors = Iterator[ValidationError]


def find_violation(schema: Keywords, text: str) -> str:
    """Return how a JSON text breaks the schema, with the keyword and the place, or ""."""
    document = SchemaDocument(schema)
    # An empty registry fetches nothing.
    validator = _Validator(document.root | {"$defs": document.definitions}, registry=Registry())
    try:
        error = best_match(validator.iter_errors(json.loads(text)))
    except Exception as failure:  # Such as endless recursion, or a number too large to hold.
        return f"it cannot be checked: {first_line(failure)[:200]}"
    if error is None:
        return ""
    keyword = error.validator or "a schema of false"
    violation = f"{error.json_path[:200]} is {quote(error.instance)}, which breaks {keyword}"
    # A key may spell half of a surrogate pair, which no message can carry.
    return violation.encode(errors="backslashreplace").decode()


def _pattern(validator: Any, pattern: str, value: Any, schema: Keywords) -> _Errors:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError("no match")


def _format(validator: Any, name: str, value: Any, schema: Keywords) -> _Errors:
    if isinstance(value, str) and not formats.conforms(value, name):
        yield ValidationError("another format")


def _multiple_of(validator: Any, step: float, value: Any, schema: Keywords) -> _Errors:
    """In decimals, as the grammar counts. In floats, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("no multiple")


def _pattern_properties(
    validator: Any, members: dict[str, Node], value: Any, schema: Keywords
) -> _Errors:
    for name in value if isinstance(value, dict) else ():
        for pattern, member in members.items():
            if matches(pattern, name):
                yield from validator.descend(value[name], member, path=name)


def _additional_properties(validator: Any, member: Node, value: Any, schema: Keywords) -> _Errors:
    listed, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for name in value if isinstance(value, dict) else ():
        if name in listed or any(matches(pattern, name) for pattern in patterns):
            continue
        if member is False:
            yield ValidationError("not listed", path=[name], instance=value[name])
        else:
            yield from validator.descend(value[name], member, path=name)


# jsonschema's own keywords know only Python's regexes, and floats.
_Validator = validators.extend(
    Draft202012Validator,
    {
        "pattern": _pattern,
        "format": _format,
        "multipleOf": _multiple_of,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
    },
)
