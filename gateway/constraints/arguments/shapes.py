"""Splits a schema into its alternatives, each a flat set of keywords."""

import itertools
from typing import Any

from corral.model.replies.value_types import ANY_TYPE, referred, type_of

Node = dict[str, Any] | bool
Shape = dict[str, Any]
"""Keywords with no `$ref`, `allOf` or `anyOf`. `type` is a set, `enum` stands for `const` too, and
`patterns` lists every `pattern`."""

# Past this many alternatives, a further choice is left to the check.
_MAX_SHAPES = 32
_STRICTER = {"minLength": max, "minItems": max, "maxLength": min, "maxItems": min}


def shapes(node: Node, root: dict[str, Any], within: tuple[str, ...] = ()) -> list[Shape]:
    """Return shapes that together allow all that the schema does."""
    if isinstance(node, bool):
        return [{"type": ANY_TYPE}] * node
    parts = [shapes(member, root, within) for member in node.get("allOf", ())]
    if (reference := node.get("$ref")) and reference not in within:
        parts.append(shapes(referred(root, reference), root, (*within, reference)))
    if "anyOf" in node:
        parts.append([shape for each in node["anyOf"] for shape in shapes(each, root, within)])
    found = [_own(node)]
    for part in parts:
        if len(found) == 1 or len(found) * len(part) <= _MAX_SHAPES:
            found = [_both(*pair) for pair in itertools.product(found, part)]
    return [shape for shape in map(_narrowed, found) if shape["type"]]


def of_constant(value: Any) -> Node:
    """Return the schema of one value, with only scalars as constants."""
    if isinstance(value, list):
        items = list(map(of_constant, value))
        return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}
    if isinstance(value, dict):
        members = {"properties": {key: of_constant(each) for key, each in value.items()}}
        return {"type": "object", **members, "required": [*value], "additionalProperties": False}
    return {"const": value}


def further_member(shape: Shape) -> Node:
    """Return the schema of an object's members that it does not list."""
    options = [
        *shape.get("patternProperties", {}).values(),
        shape.get("additionalProperties", True),
    ]
    allowed = [option for option in options if option is not False]
    return {"anyOf": allowed} if allowed else False


def _own(node: dict[str, Any]) -> Shape:
    apart = ("$ref", "$defs", "allOf", "anyOf", "const", "pattern")
    shape = {keyword: value for keyword, value in node.items() if keyword not in apart}
    named = node.get("type", ANY_TYPE)
    types = frozenset([named] if isinstance(named, str) else named)
    shape["type"] = types | {"integer"} if "number" in types else types
    shape["patterns"] = [node["pattern"]] if "pattern" in node else []
    return shape | ({"enum": [node["const"]]} if "const" in node else {})


def _both(one: Shape, other: Shape) -> Shape:
    """Return a shape for what both allow. Of a keyword that it cannot join, it keeps the first."""
    both = other | one | {"type": one["type"] & other["type"]}
    for keyword in one.keys() & other.keys():
        mine, theirs = one[keyword], other[keyword]
        if keyword in ("patterns", "required"):
            both[keyword] = list(dict.fromkeys(mine + theirs))
        elif keyword == "enum":
            both[keyword] = [value for value in mine if value in theirs]
        elif keyword in _STRICTER:
            both[keyword] = _STRICTER[keyword](mine, theirs)
        elif keyword == "items":
            both[keyword] = {"allOf": [mine, theirs]}
        elif keyword == "properties":
            shared = {key: {"allOf": [mine[key], theirs[key]]} for key in mine if key in theirs}
            both[keyword] = mine | theirs | shared
    return both


def _narrowed(shape: Shape) -> Shape:
    """Return the shape with only the constants that have its types, and only their types."""
    if "enum" not in shape:
        return shape
    values = [value for value in shape["enum"] if type_of(value) in shape["type"]]
    return shape | {"enum": values, "type": frozenset(map(type_of, values))}
