"""Finds the JSON types that a tool's schema allows a parameter to have."""

from collections.abc import Iterator
from typing import Any

ANY_TYPE = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array"}


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def parameter_types(root: dict[str, Any] | None, key: str) -> frozenset[str]:
    """Return the types that the schema names for a parameter, or all if it names none."""
    objects = list(_branches([root], root))
    listed = [each["properties"].get(key) for each in objects if _has(each, "properties", dict)]
    if not any(listed):
        listed = [each.get("additionalProperties") for each in objects]
    types = {name for schema in _branches(listed, root) for name in _named_types(schema)}
    if "number" in types:
        types.add("integer")
    return ANY_TYPE.intersection(types) or ANY_TYPE


def referred(root: Any, reference: Any) -> Any:
    """Return what a `$ref` within the schema points to, or None."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _branches(schemas: list[Any], root: Any) -> Iterator[dict[str, Any]]:
    """Yield the schemas, and all that they refer to or are combined from."""
    pending, seen = list(schemas), set()
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            pending.append(referred(root, schema.get("$ref")))
            for keyword in ("allOf", "anyOf", "oneOf"):
                pending += schema[keyword] if _has(schema, keyword, list) else []


def _named_types(schema: dict[str, Any]) -> Iterator[str]:
    if "const" in schema:
        yield type_of(schema["const"])
    elif _has(schema, "enum", list):
        yield from map(type_of, schema["enum"])
    elif named := schema.get("type"):
        yield from map(str, named if isinstance(named, list) else [named])
    else:
        yield from (name for keyword, name in _IMPLIED.items() if keyword in schema)
    if schema.get("nullable") is True:
        yield "null"


def _has(schema: dict[str, Any], keyword: str, kind: type) -> bool:
    return isinstance(schema.get(keyword), kind)
