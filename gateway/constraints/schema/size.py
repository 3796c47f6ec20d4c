"""Estimates what a rewritten schema costs. llguidance multiplies out each `allOf` of `anyOf`s."""

import math

from corral.gateway.constraints.schema.vocabulary import Node


def width(node: Node) -> int:
    """Return the number of alternatives that the schema becomes at its top."""
    if isinstance(node, bool):
        return 1
    alternatives = sum(map(width, node.get("anyOf", ()))) or 1
    return alternatives * math.prod(map(width, node.get("allOf", ())))


def weight(node: Node) -> int:
    """Return about how many subschemas the schema becomes, at all depths."""
    if isinstance(node, bool):
        return 1
    members = [
        *node.get("properties", {}).values(),
        *node.get("patternProperties", {}).values(),
        *node.get("prefixItems", ()),
        *(node[keyword] for keyword in ("items", "additionalProperties") if keyword in node),
    ]
    own = 1 + len(node.get("enum", ())) // 4 + sum(map(weight, members))
    total = width(node)
    # Each part is repeated in every alternative of the others.
    parts = [*node.get("allOf", ())]
    repeated = sum(weight(part) * total // width(part) for part in parts)
    branches = node.get("anyOf", ())
    if branches:
        repeated += sum(map(weight, branches)) * total // sum(map(width, branches))
    return own * total + repeated
