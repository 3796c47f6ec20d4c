"""Expresses the keywords that llguidance lacks in those that it has.

Each rule gives a schema that must hold beside the other keywords. It is equal to its keyword, or
stricter where its docstring says so, or else it has `UNENFORCED` in it.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from corral.gateway.constraints.schema import evaluated
from corral.gateway.constraints.schema.document import SchemaDocument
from corral.gateway.constraints.schema.matching import matches
from corral.gateway.constraints.schema.negation import negate
from corral.gateway.constraints.schema.overlap import Overlaps
from corral.gateway.constraints.schema.vocabulary import (
    TAG,
    UNENFORCED,
    Keywords,
    Node,
    allowed_kinds,
    listed_values,
)

NEGATED = "x-negated"
"""Our own keyword. It holds a branch of a `oneOf` to avoid, and the kinds for which to do so."""

_MAX_COMPARED_BRANCHES, _MAX_AVOIDED_BRANCHES = 100, 8
_MAX_ARRANGEMENTS = 100
_CONTAINED_WITHIN = 16
_NOT_ARRAY: Keywords = {"type": ["null", "boolean", "number", "string", "object"]}
_UUID = "^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"


def one_of(schema: Keywords, document: SchemaDocument, overlaps: Overlaps) -> list[Node]:
    """Return the branches of a `oneOf` for an `anyOf`: each avoids those that it overlaps."""
    branches, possible = schema["oneOf"], allowed_kinds(schema)
    if TAG in schema and (tagged := _tagged_branches(schema, document)):
        return tagged
    if len(branches) > _MAX_COMPARED_BRANCHES:
        return [{"allOf": [branch], UNENFORCED: True} for branch in branches]
    exclusive: list[Node] = []
    for index, branch in enumerate(branches):
        avoided = []
        for other in branches[:index] + branches[index + 1 :]:
            if kinds := overlaps.shared_kinds(branch, other) & possible:
                avoided.append({NEGATED: (other, kinds)})
        too_many = len(avoided) > _MAX_AVOIDED_BRANCHES
        exclusive.append({"allOf": [branch, *([] if too_many else avoided)], UNENFORCED: too_many})
    return exclusive


def _tagged_branches(schema: Keywords, document: SchemaDocument) -> list[Node] | None:
    """Return branches that require their discriminator, if its values tell them all apart.

    That is stricter where the property has a default, but Pydantic refuses a value without it.
    """
    tag = schema[TAG]
    branches: list[Node] = []
    taken: list[Any] = []
    for branch in schema["oneOf"]:
        target = _followed(branch, document)
        if isinstance(target, bool) or target.get("type") != "object":
            return None
        member = _followed(target.get("properties", {}).get(tag, True), document)
        values = listed_values(member) if isinstance(member, dict) else None
        if not values or any(value in taken for value in values):
            return None
        taken += values
        is_required = tag in target.get("required", ())
        branches.append(branch if is_required else document.requiring(branch, tag))
    return branches


def conditions(schema: Keywords, document: SchemaDocument) -> Iterator[Node]:
    """Yield a schema for each keyword that llguidance lacks, except `oneOf`."""
    kinds = allowed_kinds(schema)
    if "not" in schema:
        yield negate(schema["not"], document)
    if NEGATED in schema:
        branch, shared = schema[NEGATED]
        yield negate(branch, document, shared)
    if "if" in schema and ("then" in schema or "else" in schema):
        met = [schema["if"], schema.get("then", True)]
        unmet = [{"not": schema["if"]}, schema.get("else", True)]
        yield {"anyOf": [{"allOf": met}, {"allOf": unmet}]}
    if "object" in kinds:
        yield from _object_conditions(schema, document)
    if "array" in kinds:
        yield from _array_conditions(schema, document)


def _object_conditions(schema: Keywords, document: SchemaDocument) -> Iterator[Node]:
    if "propertyNames" in schema:
        yield _property_names(_followed(schema["propertyNames"], document))
    if "unevaluatedProperties" in schema:
        yield evaluated.other_properties(schema, document)
    for name, needed in schema.get("dependentSchemas", {}).items():
        present = {"type": "object", "required": [name], "allOf": [needed]}
        yield {"anyOf": [{"properties": {name: False}}, present]}


def _array_conditions(schema: Keywords, document: SchemaDocument) -> Iterator[Node]:
    if "unevaluatedItems" in schema:
        yield evaluated.other_items(schema, document)
    if schema.get("uniqueItems") and schema.get("maxItems", math.inf) > 1:
        yield _unique_items(schema, document)
    if "contains" in schema:
        yield _contains(schema)


def _property_names(names: Node) -> Node:
    if isinstance(names, bool) or "string" not in allowed_kinds(names):
        return names is True or {"additionalProperties": False}
    rest = {keyword: value for keyword, value in names.items() if keyword != "type"}
    closed: Keywords
    if (values := listed_values(rest)) is not None:
        pattern = rest.pop("pattern", "")
        allowed = [each for each in values if isinstance(each, str) and matches(pattern, each)]
        closed = {"properties": dict.fromkeys(allowed, True)}
        del rest["const" if "const" in rest else "enum"]
    elif "pattern" in rest:
        closed = {"patternProperties": {rest.pop("pattern"): True}}
    elif rest.get("format") == "uuid":
        closed = {"patternProperties": {_UUID: True}}
        del rest["format"]
    elif "minLength" in rest or "maxLength" in rest:
        least, most = rest.pop("minLength", 0), rest.pop("maxLength", "")
        is_possible = most == "" or least <= most
        closed = {
            "patternProperties": {rf"^[\s\S]{{{least},{most}}}$": True} if is_possible else {}
        }
    else:
        return {UNENFORCED: bool(rest)}
    return closed | {"additionalProperties": False, UNENFORCED: bool(rest)}


def _unique_items(schema: Keywords, document: SchemaDocument) -> Node:
    """List every array without repeats, if the items come from a short list of strings."""
    items = _followed(schema.get("items", True), document)
    values = listed_values(items) if isinstance(items, dict) else None
    if values is None or "prefixItems" in schema:
        return {UNENFORCED: True}
    distinct = [*dict.fromkeys(value for value in values if isinstance(value, str))]
    longest = min(len(values), schema.get("maxItems", len(values)))
    arrays = (
        list(each) for size in range(longest + 1) for each in itertools.permutations(distinct, size)
    )
    listed = list(itertools.islice(arrays, _MAX_ARRANGEMENTS + 1))
    if len(distinct) < len(values) or len(listed) > _MAX_ARRANGEMENTS:
        return {"maxItems": longest, UNENFORCED: True}
    return {"anyOf": [_NOT_ARRAY, {"enum": listed}]}


def _contains(schema: Keywords) -> Node:
    """Demand a matching item. That is stricter, since it must be one of the first few."""
    least = schema.get("minContains", 1)
    counted = {"minItems": least, UNENFORCED: least > 1 or "maxContains" in schema}
    if least == 0:
        return counted
    places = len(schema.get("prefixItems", ())) + _CONTAINED_WITHIN
    options = [
        {"prefixItems": [*[True] * place, schema["contains"]], "minItems": place + 1}
        for place in range(min(places, schema.get("maxItems", places)))
    ]
    return counted | {"anyOf": options or [_NOT_ARRAY]}


def _followed(node: Node, document: SchemaDocument) -> Node:
    """Return the target of a schema that is only a reference, or else the schema."""
    if isinstance(node, dict) and node.keys() == {"$ref"}:
        return document.target(node["$ref"])
    return node
