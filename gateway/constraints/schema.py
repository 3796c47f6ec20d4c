"""Prepares JSON Schemas for llguidance, which must enforce all of a schema or refuse it."""

import json
from collections.abc import Callable, Iterator
from typing import Any

_ONE = ("additionalItems", "additionalProperties", "items")
_MANY = (
    "$defs",
    "definitions",
    "properties",
    "patternProperties",
    "prefixItems",
    "items",
    "allOf",
    "anyOf",
    "oneOf",
)
# llguidance refuses these keywords even with values that restrict nothing.
_NO_OP_VALUES: dict[str, Any] = {"uniqueItems": False, "propertyNames": {"type": "string"}}

# llguidance holds numbers as floats.
_EXACT = 2**53
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}

Subschema = tuple[str, dict[str, Any]]


class Unenforceable(Exception):
    """A schema cannot be enforced. The arguments are the place's JSON pointer and the problem."""


def prepare(root: dict[str, Any]) -> None:
    """Adapt the schema in place, and refuse what llguidance would accept but not enforce."""
    pending, seen = [("#", root)], set()
    while pending:
        pointer, schema = pending.pop()
        if id(schema) not in seen:
            seen.add(id(schema))
            pending += [*_children(schema, pointer), *_referred(root, schema.get("$ref"))]
            _prepare_one(schema, pointer)


def _prepare_one(schema: dict[str, Any], pointer: str) -> None:
    # Under an older draft, llguidance passes over the keywords of newer ones.
    schema.pop("$schema", None)
    for keyword, value in _NO_OP_VALUES.items():
        if schema.get(keyword) == value:
            del schema[keyword]
    least, required = schema.get("minProperties"), schema.get("required")
    if isinstance(least, int | float) and least > 1 + (
        len(required) if isinstance(required, list) else 0
    ):
        raise Unenforceable(
            pointer, "minProperties can exceed the required properties by at most 1"
        )
    if any(map(_has_huge_integer, (schema.get("const"), schema.get("enum")))):
        raise Unenforceable(pointer, "integers in const and enum must be below 2**53")
    for keyword, sign in _BOUNDS.items():
        if isinstance(bound := schema.get(keyword), int | float) and abs(bound) > _EXACT:
            if bound * sign < 0:
                raise Unenforceable(pointer, f"{keyword} must be within 2**53 of zero")
            schema[keyword] = sign * _EXACT  # Inward, so what is generated is still valid.
    is_open = (
        schema.get("additionalProperties", True) in (True, {}) and "patternProperties" not in schema
    )
    if is_open and schema.get("properties"):
        # The same meaning, but keys are spelt plainly. With \u escapes, an additional key could
        # spell a declared one, and so replace its value.
        schema.update(patternProperties={"": True}, additionalProperties=False)


def to_lark(schema: dict[str, Any]) -> str:
    """Return a Lark grammar for the schema's JSON, on one line and spaced as by `json.dumps`.

    llguidance's flexible whitespace has no bound, and fixed punctuation can be fed in one step.
    """
    options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return f"start: %json {json.dumps({**schema, 'x-guidance': options})}"


def locate(schema: dict[str, Any], fails_alike: Callable[[dict[str, Any]], bool]) -> str:
    """Return the JSON pointer of the deepest subschema that shows the fault by itself.

    llguidance's own errors name no place.
    """
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    pointer, current = "#", schema
    while True:
        faulty = (
            entry for entry in _children(current, pointer) if fails_alike(definitions | entry[1])
        )
        if (deeper := next(faulty, None)) is None:
            return pointer
        pointer, current = deeper


def _children(schema: dict[str, Any], pointer: str) -> Iterator[Subschema]:
    for keyword in _MANY:
        value = schema.get(keyword)
        if isinstance(value, list) or (isinstance(value, dict) and keyword not in _ONE):
            for key, child in enumerate(value) if isinstance(value, list) else value.items():
                if isinstance(child, dict):
                    yield f"{pointer}/{keyword}/{key}", child
    for keyword in _ONE:
        if isinstance(schema.get(keyword), dict):
            yield f"{pointer}/{keyword}", schema[keyword]


def _referred(root: dict[str, Any], reference: Any) -> Iterator[Subschema]:
    """Yield the subschema that a local `$ref` points to, if there is one.

    It may lie outside `$defs`, as in OpenAPI's `#/components/schemas`.
    """
    if isinstance(reference, str) and reference.startswith("#/"):
        target: Any = root
        for key in reference[2:].split("/"):
            target = (
                target.get(key.replace("~1", "/").replace("~0", "~"))
                if isinstance(target, dict)
                else None
            )
        if isinstance(target, dict):
            yield reference, target


def _has_huge_integer(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_huge_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT
