"""JSON Schema's keywords, grouped by what they hold and by the kind of value that they restrict."""

from collections.abc import Iterable
from typing import Any

Keywords = dict[str, Any]
Node = Keywords | bool
"""A schema or a subschema."""

HOLD_ONE = (
    *("items", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
)
HOLD_LIST = ("prefixItems", "allOf", "anyOf", "oneOf")
HOLD_MAP = ("properties", "patternProperties", "dependentSchemas")

BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
"""Each bound on a number, and the side on which it stands."""
MAX_EXACT = 2**53
"""llguidance holds numbers as floats, so larger integers lose digits."""

Kinds = frozenset[str]
"""The types of JSON, with "number" split into "integer" and "fraction" so that none overlap."""

NUMBERS = frozenset({"integer", "fraction"})
ALL_KINDS = NUMBERS | {"null", "boolean", "string", "array", "object"}

KEYWORDS_OF_TYPE = {
    "number": (*BOUNDS, "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": (
        *("prefixItems", "items", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains", "unevaluatedItems"),
    ),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "required"),
        *("minProperties", "maxProperties", "propertyNames", "dependentSchemas"),
        "unevaluatedProperties",
    ),
}

UNENFORCED = "x-unenforced"
"""Our own keyword. It stands for a condition that is left to the check of the finished value."""

TAG = "x-tag"
"""Our own keyword. It holds the property that OpenAPI's `discriminator` names beside a `oneOf`."""


def kinds_of_type(names: str | Iterable[str]) -> Kinds:
    """Return the kinds that a value of `type` allows."""
    listed = frozenset([names] if isinstance(names, str) else names)
    return listed - {"number"} | NUMBERS if "number" in listed else listed


def kinds_of_value(value: Any) -> Kinds:
    match value:
        case None:
            return frozenset({"null"})
        case bool():
            return frozenset({"boolean"})
        case int() | float():
            return frozenset({"fraction" if value % 1 else "integer"})
        case str():
            return frozenset({"string"})
    return frozenset({"array" if isinstance(value, list) else "object"})


def listed_values(schema: Keywords) -> list[Any] | None:
    """Return the values in `const` or else in `enum`, or None if the schema has neither."""
    return [schema["const"]] if "const" in schema else schema.get("enum")


def allowed_kinds(schema: Keywords) -> Kinds:
    """Return the kinds that the schema's own `type`, `const` and `enum` leave."""
    kinds = kinds_of_type(schema.get("type", ALL_KINDS))
    if (values := listed_values(schema)) is not None:
        kinds &= frozenset().union(*map(kinds_of_value, values))
    return kinds


def pick(schema: Keywords, keywords: Iterable[str]) -> Keywords:
    """Return those of the keywords that the schema has, with their values."""
    return {keyword: schema[keyword] for keyword in keywords if keyword in schema}
