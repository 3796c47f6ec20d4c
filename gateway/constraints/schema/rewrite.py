"""Rewrites a JSON Schema into one that llguidance enforces whole."""

import enum
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from corral.gateway.constraints.probing import empty_definition, means_unsatisfiable, schema_fault
from corral.gateway.constraints.schema import lowering, objects, scalars
from corral.gateway.constraints.schema.cases import merge_cases
from corral.gateway.constraints.schema.document import SchemaDocument, definition_name
from corral.gateway.constraints.schema.overlap import Overlaps
from corral.gateway.constraints.schema.size import weight, width
from corral.gateway.constraints.schema.vocabulary import (
    HOLD_LIST,
    HOLD_MAP,
    HOLD_ONE,
    NUMBERS,
    UNENFORCED,
    Keywords,
    Node,
    allowed_kinds,
    kinds_of_value,
    pick,
)

# A condition is left to the check if it would make one value's grammar larger than this.
_MAX_WIDTH, _MAX_WEIGHT = 128, 4000
# The same for choices that the schema itself intersects.
_MAX_USER_WIDTH = 512
# The time to compile `maxItems` grows with its square.
_MAX_COUNTED_ITEMS = 1000
# llguidance goes on to print its own form of the regex, which no client has written.
_EMPTY_REGEX = re.compile(r"Regex is empty:.*", re.DOTALL)


@dataclass(frozen=True)
class Rewritten:
    """A schema for llguidance.

    It has no `oneOf`, no annotations, and no reference but a `$ref` to its own `$defs`.
    """

    schema: Keywords
    is_looser: bool
    """Whether it allows values that the original refuses, so that each must be checked."""
    ignored: list[str]
    """The JSON pointers of the original's formats that are not enforced."""
    fault: str
    """Why llguidance refuses even this schema, or "". Mostly it is that no value is valid."""


class _Fallback(enum.IntEnum):
    """What is given up when llguidance refuses a rewrite. Each includes those before it.

    llguidance takes some subschemas by themselves that it cannot intersect.
    """

    NONE = enum.auto()
    ANY_KEY_SPELLING = enum.auto()
    NO_CONDITIONS = enum.auto()
    NO_INTERSECTIONS = enum.auto()


class _Circular(Exception):
    """A definition is needed in its own rewriting."""


def rewrite(schema: Keywords) -> Rewritten:
    """Return the closest schema that llguidance takes. Raise `Unenforceable` for a broken one."""
    document = SchemaDocument(schema)
    rewritten = _closest(document)
    # llguidance refuses a definition without values, even where it is optional.
    while rewritten.fault and (name := empty_definition(rewritten.schema)):
        document.definitions[name] = False
        rewritten = _closest(document)
    return rewritten


def _closest(document: SchemaDocument) -> Rewritten:
    for fallback in _Fallback:
        rewriter = _Rewriter(document, fallback)
        rewritten = rewriter.run()
        fault = schema_fault(rewritten)
        if not fault or means_unsatisfiable(fault):
            break
    fault = _EMPTY_REGEX.sub("no string meets all of its keywords", fault)
    return Rewritten(rewritten, rewriter.is_looser, document.ignored, fault)


class _Rewriter:
    def __init__(self, document: SchemaDocument, fallback: _Fallback) -> None:
        self._document = document
        self._fallback = fallback
        self._overlaps = Overlaps(document)
        self._definitions: dict[str, Node | None] = {}
        """Those that are rewritten, by their `$ref`. None stands for one in progress."""
        self._referred: list[str] = []
        self.is_looser = False

    def run(self) -> Keywords:
        root = self._rewrite(self._document.root, _MAX_WIDTH)
        definitions = {
            definition_name(reference): self._definition(reference)
            for reference in self._referred  # The list grows as it is read.
        }
        keywords = root if isinstance(root, dict) else {"allOf": [root]}
        return keywords | {"$defs": definitions} if definitions else keywords

    def _definition(self, reference: str) -> Node:
        if reference not in self._definitions:
            self._definitions[reference] = None
            target = self._document.target(reference)
            self._definitions[reference] = self._rewrite(target, _MAX_WIDTH)
        if (definition := self._definitions[reference]) is None:
            raise _Circular
        return definition

    def _rewrite(self, node: Node, room: int) -> Node:
        """Rewrite a subschema. Its conditions may make it `room` alternatives wide."""
        if isinstance(node, bool):
            return node
        if not allowed_kinds(node):
            return False
        self.is_looser |= bool(node.get(UNENFORCED))
        parts: list[Node] = [self._own_keywords(node)]
        for keyword, member in _applicators(merge_cases(node)):
            left = room // width({"allOf": parts})
            if keyword == "$ref":
                parts.append(self._refer(member))
            elif keyword == "allOf":
                parts.append(self._rewrite(member, left))
            elif keyword == "anyOf":
                parts.append(self._any_of(member, left))
            else:
                branches = lowering.one_of(node, self._document, self._overlaps)
                parts.append(self._any_of(branches, left))
        if _inherits_first(node):  # Properties are generated in the order of the parts.
            parts.append(parts.pop(0))
        result = self._intersect(parts)
        for condition in lowering.conditions(node, self._document):
            result = self._add_condition(result, condition, room)
        return result

    def _refer(self, reference: str) -> Node:
        target = self._document.target(reference)
        if isinstance(target, bool):
            return target
        self._referred.append(reference)
        return {"$ref": reference}

    def _any_of(self, members: list[Node], room: int) -> Node:
        possible = [member for member in members if member is not False]
        rewritten = (self._rewrite(member, room // len(possible)) for member in possible)
        branches = [branch for branch in rewritten if branch is not False]
        return {"anyOf": branches} if len(branches) > 1 else next(iter(branches), False)

    def _add_condition(self, node: Node, condition: Node, room: int) -> Node:
        """Return a rewritten schema with a further condition, if that keeps it small enough."""
        if self._fallback < _Fallback.NO_CONDITIONS:
            part = self._rewrite(condition, room // width(node))
            both = self._intersect([node, part])
            if width(part) == 1 or (width(both) <= room and weight(both) <= _MAX_WEIGHT):
                return both
        self.is_looser = True
        return node

    def _intersect(self, parts: list[Node]) -> Node:
        """Return one schema for rewritten parts that must all hold."""
        if any(part is False for part in parts):
            return False
        schemas = [part for part in parts if isinstance(part, dict) and part]
        if len(schemas) < 2:
            return next(iter(schemas), True)
        if self._fallback == _Fallback.NO_INTERSECTIONS:
            self.is_looser = True
            return max(schemas, key=lambda schema: ("$ref" in schema, weight(schema)))
        kept: list[Node] = []
        for schema in schemas:
            try:
                part = self._inline(schema)
            except _Circular:
                self.is_looser = True
                return schema
            so_far = width({"allOf": kept})
            if min(so_far, width(part)) > 1 and so_far * width(part) > _MAX_USER_WIDTH:
                self.is_looser = True
            else:
                kept.append(part)
        first, *others = kept
        if isinstance(first, dict) and "anyOf" not in first:
            return first | {"allOf": [*first.get("allOf", ()), *others]}
        return {"allOf": kept}

    def _inline(self, node: Node, within: tuple[str, ...] = ()) -> Node:
        """Replace the references at a schema's top by their targets.

        llguidance cannot intersect a reference with anything inside the definition that it names.
        """
        if isinstance(node, bool):
            return node
        if (reference := node.get("$ref")) is not None:
            if reference in within:
                raise _Circular
            return self._inline(self._definition(reference), (*within, reference))
        if "anyOf" in node:
            return node | {"anyOf": [self._inline(branch, within) for branch in node["anyOf"]]}
        return node

    def _own_keywords(self, schema: Keywords) -> Keywords:
        """Return the keywords that llguidance has, with their subschemas rewritten."""
        own, kinds = pick(schema, ["type", "const", "enum"]), allowed_kinds(schema)
        if "enum" in own:  # llguidance fails on a fraction among integers.
            own["enum"] = [value for value in own["enum"] if kinds_of_value(value) <= kinds]
        if kinds & NUMBERS:
            own |= self._enforced(scalars.adapt_number(schema))
        if "string" in kinds:
            own |= self._enforced(scalars.adapt_string(schema))
        if "array" in kinds:
            own |= self._rewrite_members(pick(schema, ["prefixItems", "items", "minItems"]))
            if schema.get("maxItems", 0) > _MAX_COUNTED_ITEMS:
                self.is_looser = True
            else:
                own |= pick(schema, ["maxItems"])
        if "object" in kinds:
            own |= self._object_keywords(schema)
        return own

    def _object_keywords(self, schema: Keywords) -> Keywords:
        adapted = self._enforced(objects.adapt_members(schema, self._document))
        keywords = self._rewrite_members(adapted)
        counts = self._enforced(objects.adapt_counts(schema))
        if self._fallback < _Fallback.NO_CONDITIONS:
            keywords |= counts
        else:
            self.is_looser |= bool(counts)
        plain = self._enforced(objects.spell_keys_plainly(keywords))
        if self._fallback == _Fallback.NONE:
            return plain
        self.is_looser |= plain != keywords
        return keywords

    def _rewrite_members(self, schema: Keywords) -> Keywords:
        """Rewrite the subschemas for an array's items or an object's properties."""
        rewritten = dict(schema)
        for keyword, value in schema.items():
            if keyword in HOLD_ONE:
                rewritten[keyword] = self._rewrite(value, _MAX_WIDTH)
            elif keyword in HOLD_LIST:
                rewritten[keyword] = [self._rewrite(each, _MAX_WIDTH) for each in value]
            elif keyword in HOLD_MAP:
                rewritten[keyword] = {key: self._rewrite(value[key], _MAX_WIDTH) for key in value}
        return rewritten

    def _enforced(self, keywords: Keywords) -> Keywords:
        """Return the keywords without `UNENFORCED`, and note if that leaves something out."""
        self.is_looser |= bool(keywords.get(UNENFORCED))
        return {keyword: value for keyword, value in keywords.items() if keyword != UNENFORCED}


def _applicators(schema: Keywords) -> Iterator[tuple[str, Any]]:
    """Yield the keywords that apply subschemas in place, and `allOf` once for each member."""
    for keyword, value in schema.items():
        if keyword == "allOf":
            yield from ((keyword, member) for member in value)
        elif keyword in ("$ref", "anyOf", "oneOf"):
            yield keyword, value


def _inherits_first(schema: Keywords) -> bool:
    """Return whether the schema names other schemas before it lists its own properties."""
    order = [key for key in schema if key in ("properties", "$ref", "allOf", "anyOf", "oneOf")]
    return "properties" in order[1:]
