"""Finds where the branches of a `oneOf` overlap. Most never do, and are then a plain `anyOf`."""

from corral.gateway.constraints.schema.document import SchemaDocument
from corral.gateway.constraints.schema.vocabulary import (
    ALL_KINDS,
    Keywords,
    Kinds,
    Node,
    allowed_kinds,
    kinds_of_value,
    listed_values,
)

_NONE: Kinds = frozenset()


class Overlaps:
    """Compares subschemas of one document. Where it cannot tell, it says that they overlap."""

    def __init__(self, document: SchemaDocument) -> None:
        self._document = document
        self._known: dict[tuple[int, int], Kinds] = {}

    def shared_kinds(self, first: Node, second: Node) -> Kinds:
        """Return the kinds of value of which one may be valid under both schemas."""
        if first is False or second is False:
            return _NONE
        pair = id(first), id(second)
        if pair not in self._known:
            self._known[pair] = ALL_KINDS  # The answer if a reference leads back here.
            self._known[pair] = self._compare(first, second)
        return self._known[pair]

    def _compare(self, first: Node, second: Node) -> Kinds:
        kinds = self._compare_keywords(_keywords(first), _keywords(second))
        for one, other in ((_keywords(first), second), (_keywords(second), first)):
            targets = [self._document.target(one["$ref"])] if "$ref" in one else []
            for member in (*targets, *one.get("allOf", ())):
                kinds = kinds and kinds & self.shared_kinds(member, other)
            for keyword in ("anyOf", "oneOf"):
                if kinds and keyword in one:
                    kinds &= _NONE.union(*(self.shared_kinds(each, other) for each in one[keyword]))
        return kinds

    def _compare_keywords(self, first: Keywords, second: Keywords) -> Kinds:
        kinds = allowed_kinds(first) & allowed_kinds(second)
        values, others = listed_values(first), listed_values(second)
        if values is not None and others is not None:
            kinds &= _NONE.union(*(kinds_of_value(each) for each in values if each in others))
        required = (*first.get("required", ()), *second.get("required", ()))
        if "object" in kinds and not all(
            self.shared_kinds(_property(first, name), _property(second, name)) for name in required
        ):
            return kinds - {"object"}
        return kinds


def _keywords(node: Node) -> Keywords:
    return node if isinstance(node, dict) else {}


def _property(schema: Keywords, name: str) -> Node:
    """Return a schema that the property's value is sure to be held to."""
    other = "patternProperties" in schema or schema.get("additionalProperties", True)
    member: Node = schema.get("properties", {}).get(name, other)
    return member
