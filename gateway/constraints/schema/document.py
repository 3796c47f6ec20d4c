"""Reads a client's schema into one plain form, which both rewriting and checking rely on."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from corral.errors import quote
from corral.gateway.constraints.schema import drafts, formats, matching, scalars
from corral.gateway.constraints.schema.places import References, Unenforceable, below
from corral.gateway.constraints.schema.vocabulary import (
    BOUNDS,
    HOLD_LIST,
    HOLD_MAP,
    HOLD_ONE,
    MAX_EXACT,
    TAG,
    Keywords,
    Node,
)

_DEFS = "#/$defs/"
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_COUNTS = [
    f"{side}{noun}"
    for side in ("min", "max")
    for noun in ("Length", "Items", "Contains", "Properties")
]
_TypeName = Literal["null", "boolean", "integer", "number", "string", "array", "object"]
_SHAPES: dict[str, tuple[Any, str]] = {
    "type": (_TypeName | list[_TypeName], "one or more of JSON Schema's types"),
    "const": (Any, "a value"),
    "required": (list[str], "a list of names"),
    "uniqueItems": (bool, "true or false"),
    "multipleOf": (Annotated[float, Meta(gt=0)], "a number above 0"),
    **dict.fromkeys(BOUNDS, (float, "a number")),
    **dict.fromkeys(_COUNTS, (Annotated[float, Meta(ge=0, multiple_of=1)], "a count")),
    **dict.fromkeys(("pattern", "format", *_REFERENCES), (str, "a string")),
    **dict.fromkeys(HOLD_ONE, (Any, "a schema")),
    **dict.fromkeys(("enum", *HOLD_LIST), (list, "a list")),
    **dict.fromkeys((*HOLD_MAP, *_DEPENDENCIES), (dict, "an object")),
}
"""Every keyword that restricts a value, with the type that it must have and the words for that."""


class SchemaDocument:
    """A well-formed schema in draft 2020-12, without annotations. The original stays unchanged.

    Every reference is a `$ref` to one of `definitions`, and every dependency is in
    `dependentSchemas`. Making one raises `Unenforceable` for a schema that is broken.
    """

    def __init__(self, schema: Keywords) -> None:
        self.definitions: dict[str, Node] = {}
        self.ignored: list[str] = []
        """The JSON pointers of formats that are not known, or that their schema contradicts."""
        self.property_names: dict[str, None] = {}
        """Every name that is declared or required anywhere."""
        self._references = References(schema)
        self._names: dict[str, str] = {}
        self._unread: list[tuple[str, Any]] = []
        self.root = self._read_keywords(schema, "#")
        while self._unread:
            pointer, target = self._unread.pop()
            self.definitions[self._names[pointer]] = self._read(target, pointer)

    def target(self, reference: str) -> Node:
        return self.definitions[definition_name(reference)]

    def requiring(self, schema: Keywords, name: str) -> Keywords:
        """Return a schema that also requires a property.

        A reference gets a definition of its own, because a recursive one cannot be intersected.
        """
        if schema.keys() != {"$ref"}:
            return schema | {"required": [*schema.get("required", ()), name]}
        reference = f"{schema['$ref']}_with_{name.encode().hex()}"
        target = self.target(schema["$ref"])
        stricter = target if isinstance(target, bool) else self.requiring(target, name)
        self.definitions.setdefault(definition_name(reference), stricter)
        return {"$ref": reference}

    def _read(self, node: Any, pointer: str) -> Node:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise Unenforceable(pointer, f"a schema is an object or a boolean, not {quote(node)}")
        return self._read_keywords(node, pointer) or True

    def _read_keywords(self, original: Keywords, pointer: str) -> Keywords:
        given = {key: value for key, value in drafts.upgrade(original).items() if key in _SHAPES}
        schema: Keywords = {}
        further: list[Node] = []
        for keyword, value in given.items():
            _check_value(keyword, value, pointer)
            name, member = self._read_keyword(keyword, value, pointer)
            if name in schema:  # Two drafts' spellings of one keyword.
                further.append({name: member})
            else:
                schema[name] = member
        # A format is only a hint in the standard. A "duration" may have a pattern for "5m".
        if "format" in schema and (
            schema["format"] not in formats.KNOWN or scalars.contradicts_format(schema)
        ):
            self.ignored.append(below(pointer, "format"))
            del schema["format"]
        match original:
            case {"oneOf": list(), "discriminator": {"propertyName": str(name)}}:
                schema[TAG] = name
        if further:
            schema["allOf"] = [*schema.get("allOf", ()), *further]
        for keyword in ("properties", "required", "dependentSchemas"):
            self.property_names |= dict.fromkeys(schema.get(keyword, ()))
        return schema

    def _read_keyword(self, keyword: str, value: Any, pointer: str) -> tuple[str, Any]:
        """Return a keyword's name and value in the plain form."""
        place = below(pointer, keyword)
        if keyword in _REFERENCES:
            return "$ref", self._refer(*self._references.resolve(keyword, value, pointer))
        if keyword in _DEPENDENCIES:
            keyword = "dependentSchemas"
            value = {name: _as_schema(needed) for name, needed in value.items()}
        if keyword in HOLD_ONE:
            return keyword, self._read(value, place)
        if keyword in HOLD_LIST:
            return keyword, [self._read(each, below(place, i)) for i, each in enumerate(value)]
        if keyword in HOLD_MAP:
            return keyword, {key: self._read(value[key], below(place, key)) for key in value}
        return keyword, int(value) if keyword in _COUNTS else value

    def _refer(self, pointer: str, target: Any) -> str:
        """Return the `$ref` for a place, which is read later if it is new."""
        if pointer not in self._names:
            stem = re.sub(r"\W", "", pointer.rpartition("/")[2], flags=re.ASCII)
            self._names[pointer] = f"{stem}_{len(self._names)}"
            self._unread.append((pointer, target))
        return _DEFS + self._names[pointer]


def definition_name(reference: str) -> str:
    """Return the key in `$defs` that a document's `$ref` points to."""
    return reference.removeprefix(_DEFS)


def _as_schema(dependency: Any) -> Any:
    """Return a dependency as a schema, though it may be a list of names, or one name."""
    names = [dependency] if isinstance(dependency, str) else dependency
    return {"required": names} if isinstance(names, list) else dependency


def _check_value(keyword: str, value: Any, pointer: str) -> None:
    shape, words = _SHAPES[keyword]
    try:
        msgspec.convert(value, shape)
    except msgspec.ValidationError:
        raise Unenforceable(pointer, f"{keyword} must be {words}, not {quote(value)}") from None
    if keyword in ("const", "enum") and _has_huge_integer(value):
        raise Unenforceable(pointer, "integers in const and enum must be below 2**53")
    if keyword in BOUNDS and value * BOUNDS[keyword] < -MAX_EXACT:
        raise Unenforceable(pointer, f"{keyword} must be within 2**53 of zero")
    for pattern in {"pattern": [value], "patternProperties": value}.get(keyword, ()):
        if problem := matching.syntax_error(pattern):
            raise Unenforceable(pointer, f"{quote(pattern)} is not a regex: {problem}")


def _has_huge_integer(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_huge_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > MAX_EXACT
