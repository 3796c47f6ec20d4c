"""Finds places in a schema as the client wrote it: what a reference names, and where a fault is."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from corral.errors import quote
from corral.gateway.constraints.schema.vocabulary import (
    HOLD_LIST,
    HOLD_MAP,
    HOLD_ONE,
    Keywords,
    pick,
)

_DEFINITIONS = ("$defs", "definitions")
_MAPS = {*HOLD_MAP, *_DEFINITIONS, "dependencies"}
_HOLDERS = {*HOLD_ONE, *HOLD_LIST, *_MAPS, "additionalItems"}
# Any base will do, if `urljoin` knows its scheme. Nothing is ever fetched.
_ROOT_URI = "file:///schema"


class Unenforceable(Exception):
    """A schema is broken or cannot be enforced, at the place that a JSON pointer names."""

    def __init__(self, pointer: str, problem: str) -> None:
        super().__init__(problem)
        self.pointer = pointer


def below(pointer: str, key: str | int) -> str:
    """Return the JSON pointer of a member of what `pointer` names."""
    return f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}"


class References:
    """Resolves references within one schema, whichever draft's ids and anchors it uses."""

    def __init__(self, root: Keywords) -> None:
        self._root = root
        self._pointers = {_ROOT_URI: "#"}
        self._bases: dict[str, str] = {}
        self._dynamic_anchors: list[str] = []
        is_draft_4 = "id" in root or "draft-04" in str(root.get("$schema"))
        self._id_keyword = "id" if is_draft_4 and "$id" not in root else "$id"
        self._index(root, "#", _ROOT_URI)

    def resolve(self, keyword: str, reference: str, pointer: str) -> tuple[str, Any]:
        """Return the pointer and the value that a reference at `pointer` names."""
        base = self._bases.get(pointer, _ROOT_URI)
        uri, fragment = _join(base, reference)
        if keyword != "$ref" and self._dynamic_anchors.count(fragment) > 1:
            raise Unenforceable(pointer, f"{keyword} may name only an anchor that is unique")
        if uri not in self._pointers:
            raise Unenforceable(
                pointer, f"{quote(reference)} is outside the schema, and nothing is fetched"
            )
        if fragment and not fragment.startswith("/"):
            anchored = self._pointers.get(f"{uri}#{fragment}")
            targets = [anchored] if anchored else []
        else:
            targets = [self._pointers[uri] + fragment]
            if reference.startswith("#"):
                # Many authors give a subschema an id, and still mean the root by "#".
                targets.append(f"#{fragment}")
        for target in targets:
            with contextlib.suppress(LookupError, TypeError, ValueError):
                return target, self._value_at(target)
        raise Unenforceable(pointer, f"{quote(reference)} names nothing")

    def _index(self, schema: Keywords, pointer: str, base: str) -> None:
        anchors = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
        own_id = schema.get(self._id_keyword)
        if isinstance(own_id, str):
            base, fragment = _join(base, own_id)
            self._pointers.setdefault(base, pointer)
            anchors.append(fragment)
        for anchor in filter(None, anchors):
            self._pointers.setdefault(f"{base}#{anchor}", pointer)
        if "$dynamicAnchor" in schema or schema.get("$recursiveAnchor"):
            self._dynamic_anchors.append(schema.get("$dynamicAnchor", ""))
        self._bases[pointer] = base
        for place, child in _children(schema, pointer):
            self._index(child, place, base)

    def _value_at(self, pointer: str) -> Any:
        value: Any = self._root
        for key in pointer.split("/")[1:]:
            name = key.replace("~1", "/").replace("~0", "~")
            value = value[int(name) if isinstance(value, list) else name]
        return value


def locate(schema: Keywords, fails_alike: Callable[[Keywords], bool]) -> str:
    """Return the JSON pointer of the deepest subschema that shows the fault by itself.

    llguidance's own errors name no place.
    """
    definitions = pick(schema, _DEFINITIONS)
    pointer, current = "#", schema
    while True:
        faulty = (
            entry for entry in _children(current, pointer) if fails_alike(definitions | entry[1])
        )
        if (deeper := next(faulty, None)) is None:
            return pointer
        pointer, current = deeper


def _join(base: str, reference: str) -> tuple[str, str]:
    """Return the URI and the fragment of a reference. `urljoin` loses a base such as a URN."""
    uri, fragment = urldefrag(reference)
    return urljoin(base, uri) if uri else base, unquote(fragment)


def _children(schema: Keywords, pointer: str) -> Iterator[tuple[str, Keywords]]:
    for keyword, value in schema.items():
        if keyword not in _HOLDERS:
            continue
        place = below(pointer, keyword)
        if isinstance(value, list):
            members = {below(place, index): member for index, member in enumerate(value)}
        elif isinstance(value, dict) and keyword in _MAPS:
            members = {below(place, name): member for name, member in value.items()}
        else:
            members = {place: value}
        yield from (entry for entry in members.items() if isinstance(entry[1], dict))
