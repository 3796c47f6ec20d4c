"""Finds the JSON types that a tool's schema allows a parameter to have."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

ANY_TYPE = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
_INDEX = re.compile("0|[1-9][0-9]{0,8}")
_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array"}


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


@dataclass(frozen=True)
class Allowed:
    """What a schema says of one parameter."""

    types: frozenset[str]
    """Those that it names, or all if it names none."""
    constants: list[Any]


def allowed_for(root: dict[str, Any] | None, key: str) -> Allowed:
    """Return what the schema allows a parameter to be."""
    objects = list(_branches([root], root))
    listed = [each["properties"].get(key) for each in objects if _has(each, "properties", dict)]
    if not any(listed):
        listed = [each.get("additionalProperties") for each in objects]
        # Of every pattern, because a client's pattern could take any time to match.
        for each in objects:
            if _has(each, "patternProperties", dict):
                listed += each["patternProperties"].values()
    schemas = list(_branches(listed, root))
    types = {name for schema in schemas for name in _named_types(schema)}
    if "number" in types:
        types.add("integer")
    constants = [value for schema in schemas for value in _constants(schema)]
    return Allowed(ANY_TYPE.intersection(types) or ANY_TYPE, constants)


def listed_keys(root: dict[str, Any] | None) -> set[str]:
    """Return the parameters that a schema names."""
    objects = [each for each in _branches([root], root) if _has(each, "properties", dict)]
    return {key for each in objects for key in each["properties"]}


def takes_any_key(root: dict[str, Any] | None) -> bool:
    """Return whether a schema expects parameters that it does not name."""
    if not listed_keys(root):
        return True
    keywords = "additionalProperties", "patternProperties"
    values = (each.get(keyword) for each in _branches([root], root) for keyword in keywords)
    return any(value not in (None, False) for value in values)


def referred(root: Any, reference: Any) -> Any:
    """Return what a `$ref` within the schema points to, or None."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(root, list) and _INDEX.fullmatch(key) and int(key) < len(root):
            root = root[int(key)]
        else:
            root = root.get(key) if isinstance(root, dict) else None
    return root


def _branches(schemas: list[Any], root: Any) -> Iterator[dict[str, Any]]:
    """Yield the schemas, and all that they refer to or are combined from."""
    pending, seen = list(schemas), set()
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            pending.append(referred(root, schema.get("$ref")))
            for keyword in ("allOf", "anyOf", "oneOf"):
                pending += schema[keyword] if _has(schema, keyword, list) else []


def _constants(schema: dict[str, Any]) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return list(schema["enum"]) if _has(schema, "enum", list) else []


def _named_types(schema: dict[str, Any]) -> Iterator[str]:
    if constants := _constants(schema):
        yield from map(type_of, constants)
    elif named := schema.get("type"):
        yield from map(str, named if isinstance(named, list) else [named])
    else:
        yield from (name for keyword, name in _IMPLIED.items() if keyword in schema)
    if schema.get("nullable") is True:
        yield "null"


def _has(schema: dict[str, Any], keyword: str, kind: type) -> bool:
    return isinstance(schema.get(keyword), kind)
