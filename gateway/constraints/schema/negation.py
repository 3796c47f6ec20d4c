"""Writes what a schema refuses as a schema without `not` at its top."""

import itertools
from collections.abc import Iterator
from typing import Any

from corral.gateway.constraints.schema import patterns
from corral.gateway.constraints.schema.document import SchemaDocument
from corral.gateway.constraints.schema.vocabulary import (
    ALL_KINDS,
    KEYWORDS_OF_TYPE,
    NUMBERS,
    UNENFORCED,
    Keywords,
    Kinds,
    Node,
    allowed_kinds,
    kinds_of_type,
    kinds_of_value,
    listed_values,
    pick,
)

# References can make a schema endless, and a negation that reaches deeper is too wide to use.
# A step to a property counts twice, because it multiplies the work.
_MAX_DEPTH = 6
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}


def negate(node: Node, document: SchemaDocument, kinds: Kinds = ALL_KINDS, depth: int = 0) -> Node:
    """Return a schema for the values that `node` refuses, and those that are not of the `kinds`."""
    if node is False:
        return True
    if depth > _MAX_DEPTH:
        return {UNENFORCED: True}
    schema = {} if node is True else node
    kinds &= allowed_kinds(schema)
    if (values := listed_values(schema)) is not None and kinds & NUMBERS:
        kinds |= NUMBERS  # The ranges around the listed numbers hold both kinds.
    ways = [_of_kinds(ALL_KINDS - kinds)]
    for type_name, keywords in KEYWORDS_OF_TYPE.items():
        if kinds & kinds_of_type(type_name):
            for keyword, value in pick(schema, keywords).items():
                broken = _ways_to_break(keyword, value, document, depth + 1)
                ways += ({"type": type_name, **way} for way in broken)
    if values is not None:
        ways += _other_values(values, kinds)
    if "const" in schema and "enum" in schema:
        ways.append(negate({"enum": schema["enum"]}, document))
    ways += _ways_to_break_applicators(schema, document, kinds, depth + 1)
    return {"anyOf": ways}


def _of_kinds(kinds: Kinds) -> Node:
    if "fraction" not in kinds:
        return {"type": sorted(kinds)} if kinds else False
    names = sorted(kinds - NUMBERS | {"number"})
    return {"type": names} if "integer" in kinds else {"type": names, UNENFORCED: True}


def _ways_to_break(
    keyword: str, value: Any, document: SchemaDocument, depth: int
) -> Iterator[Keywords]:
    """Yield the ways in which a value of the keyword's own type can break it."""
    match keyword:
        case "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum":
            yield {_OPPOSITE_BOUNDS[keyword]: value}
        case "minLength" | "minItems" | "minProperties":
            if value:
                yield {keyword.replace("min", "max"): value - 1}
        case "maxLength" | "maxItems" | "maxProperties":
            yield {keyword.replace("max", "min"): value + 1}
        case "pattern" if "(?" not in value.replace("(?:", ""):
            is_anchored = value.startswith("^") and "|" not in value
            yield {"pattern": f"^(?!{value})" if is_anchored else rf"^(?![\s\S]*(?:{value}))"}
        case "required":
            yield from ({"properties": {name: False}} for name in value)
        case "properties":
            for name, member in value.items():
                if member is not True:
                    broken = negate(member, document, depth=depth + 1)
                    yield {"properties": {name: broken}, "required": [name]}
        case "items" | "additionalProperties" | "propertyNames" if value is True:
            pass
        case _:
            yield {UNENFORCED: True}


def _ways_to_break_applicators(
    schema: Keywords, document: SchemaDocument, kinds: Kinds, depth: int
) -> Iterator[Node]:
    if "$ref" in schema:
        yield negate(document.target(schema["$ref"]), document, kinds, depth)
    for member in schema.get("allOf", ()):
        yield negate(member, document, kinds, depth)
    if "anyOf" in schema:
        yield {"allOf": [negate(member, document, kinds, depth) for member in schema["anyOf"]]}
    if "not" in schema:
        yield schema["not"]
    if "oneOf" in schema or "if" in schema:
        yield {UNENFORCED: True}


def _other_values(values: list[Any], kinds: Kinds) -> Iterator[Node]:
    """Yield schemas for the values of these kinds that are not in the list."""
    if "boolean" in kinds:
        yield {"enum": [flag for flag in (True, False) if not any(flag is each for each in values)]}
    if "string" in kinds:
        words = "|".join(patterns.literal(each) for each in values if isinstance(each, str))
        yield {"type": "string", "pattern": f"^(?!(?:{words})$)"}
    if kinds & NUMBERS:
        numbers = sorted({each for each in values if kinds_of_value(each) <= NUMBERS})
        yield {"type": "number", "exclusiveMaximum": numbers[0]}
        for low, high in itertools.pairwise(numbers):
            # llguidance fails on a range of integers that has none, unless it has a step.
            step = {"multipleOf": 1e-6} if high - low == 1 else {}
            yield {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high, **step}
        yield {"type": "number", "exclusiveMinimum": numbers[-1]}
    if containers := kinds & {"array", "object"}:
        yield {"type": sorted(containers), UNENFORCED: True}
