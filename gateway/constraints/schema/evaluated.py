"""Expresses `unevaluatedProperties` and `unevaluatedItems` by what the schemas beside them list."""

from collections.abc import Iterator

from corral.gateway.constraints.schema.document import SchemaDocument
from corral.gateway.constraints.schema.vocabulary import UNENFORCED, Keywords, Node

_Applied = list[tuple[Keywords, bool]]
"""Schemas that apply to one value, each with whether it always does."""


def other_properties(schema: Keywords, document: SchemaDocument) -> Node:
    """Return a schema that holds the properties which nothing lists to `unevaluatedProperties`."""
    applied = _applied(schema, document)
    rest = _for_the_rest(applied, "additionalProperties", "unevaluatedProperties")
    if rest is not None:
        return rest
    listed: Keywords = {"additionalProperties": schema["unevaluatedProperties"]}
    for each, always in applied:
        for keyword in ("properties", "patternProperties"):
            if each.get(keyword):
                listed[keyword] = listed.get(keyword, {}) | dict.fromkeys(each[keyword], True)
                listed[UNENFORCED] = listed.get(UNENFORCED) or not always
    return listed


def other_items(schema: Keywords, document: SchemaDocument) -> Node:
    """Return a schema that holds the items which nothing lists to `unevaluatedItems`."""
    applied = _applied(schema, document)
    if (rest := _for_the_rest(applied, "items", "unevaluatedItems")) is not None:
        return rest
    if any("contains" in each for each, _ in applied):
        return {UNENFORCED: True}
    longest = max(len(each.get("prefixItems", ())) for each, _ in applied)
    certain = max(len(each.get("prefixItems", ())) for each, always in applied if always)
    return {
        "prefixItems": [True] * longest,
        "items": schema["unevaluatedItems"],
        UNENFORCED: certain < longest,
    }


def _for_the_rest(applied: _Applied, additional: str, unevaluated: str) -> Node | None:
    """Return what is left to enforce if another keyword takes all the rest, or else None."""
    (schema, _), *others = applied
    if schema[unevaluated] is True or additional in schema:
        return True
    takers = [always for each, always in others if additional in each or unevaluated in each]
    return {UNENFORCED: not any(takers)} if takers else None


def _applied(schema: Keywords, document: SchemaDocument) -> _Applied:
    applied, seen = [(schema, True)], {(id(schema), True)}
    for each, always in applied:  # The list grows as it is read.
        for member, is_certain in _in_place(each, document):
            key = id(member), always and is_certain
            if isinstance(member, dict) and key not in seen:
                seen.add(key)
                applied.append((member, key[1]))
    return applied


def _in_place(schema: Keywords, document: SchemaDocument) -> Iterator[tuple[Node, bool]]:
    """Yield the subschemas that apply to the same value, each with whether it always does."""
    if "$ref" in schema:
        yield document.target(schema["$ref"]), True
    yield from ((member, True) for member in schema.get("allOf", ()))
    conditional = [
        *schema.get("anyOf", ()),
        *schema.get("oneOf", ()),
        *schema.get("dependentSchemas", {}).values(),
        *(schema[keyword] for keyword in ("if", "then", "else") if keyword in schema),
    ]
    yield from ((member, False) for member in conditional)
