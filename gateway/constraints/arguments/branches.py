"""Splits a schema into its alternatives, each a flat set of keywords."""

import itertools
from typing import Any

from corral.model.replies.value_types import ANY_TYPE, referred, type_of

Node = dict[str, Any] | bool
Branch = dict[str, Any]
"""Keywords with no `$ref`, `allOf` or `anyOf`. `type` is a set, `enum` stands for `const` too, and
`patterns` lists every `pattern`."""

# Past this many alternatives, a further choice is left to the check.
_MAX_BRANCHES = 32
_STRICTER = {"minLength": max, "minItems": max, "maxLength": min, "maxItems": min}


def branches(node: Node, root: dict[str, Any], within: tuple[str, ...] = ()) -> list[Branch]:
    """Return branches that together allow all that the schema does."""
    if isinstance(node, bool):
        return [{"type": ANY_TYPE}] if node else []
    parts = [branches(member, root, within) for member in node.get("allOf", ())]
    if (reference := node.get("$ref")) and reference not in within:
        parts.append(branches(referred(root, reference), root, (*within, reference)))
    if "anyOf" in node:
        parts.append([branch for each in node["anyOf"] for branch in branches(each, root, within)])
    found = [_own(node)]
    for part in parts:
        if len(found) == 1 or len(found) * len(part) <= _MAX_BRANCHES:
            found = [_both(*pair) for pair in itertools.product(found, part)]
    return [branch for branch in map(_narrowed, found) if branch["type"]]


def of_constant(value: Any) -> Node:
    """Return the schema of one value, with only scalars as constants."""
    if isinstance(value, list):
        items = list(map(of_constant, value))
        return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}
    if isinstance(value, dict):
        members = {"properties": {key: of_constant(each) for key, each in value.items()}}
        return {"type": "object", **members, "required": [*value], "additionalProperties": False}
    return {"const": value}


def further_member(branch: Branch) -> Node:
    """Return the schema of an object's members that it does not list."""
    options = [
        *branch.get("patternProperties", {}).values(),
        branch.get("additionalProperties", True),
    ]
    allowed = [option for option in options if option is not False]
    return {"anyOf": allowed} if allowed else False


def _own(node: dict[str, Any]) -> Branch:
    apart = ("$ref", "$defs", "allOf", "anyOf", "const", "pattern")
    branch = {keyword: value for keyword, value in node.items() if keyword not in apart}
    named = node.get("type", ANY_TYPE)
    types = frozenset([named] if isinstance(named, str) else named)
    branch["type"] = types | {"integer"} if "number" in types else types
    branch["patterns"] = [node["pattern"]] if "pattern" in node else []
    return branch | ({"enum": [node["const"]]} if "const" in node else {})


def _both(one: Branch, other: Branch) -> Branch:
    """Return a branch for what both allow. Of a keyword that it cannot join, it keeps the first."""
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


def _narrowed(branch: Branch) -> Branch:
    """Return the branch with only the constants that have its types, and only their types."""
    if "enum" not in branch:
        return branch
    values = [value for value in branch["enum"] if type_of(value) in branch["type"]]
    return branch | {"enum": values, "type": frozenset(map(type_of, values))}
