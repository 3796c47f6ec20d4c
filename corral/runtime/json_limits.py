"""Refuses JSON text with too many values, before it is parsed.

Parsing holds the GIL, and can take a hundred bytes of memory for three of JSON.
"""

from corral.settings import Limits

_NOT_MARKS = bytes(set(range(256)) - set(b'"[{,:'))
_SLICE_BYTES = 2**18


def check_values(raw: bytes, what: str, limits: Limits) -> int:
    """Return the number of objects and lists in JSON text, or refuse it for too many values."""
    containers, items, fields = _count_values(raw)
    limits.check("max_values", what, containers, "objects and lists")
    limits.check("max_fields", what, fields, "fields")
    limits.check("max_items", what, items, "items or more")
    return containers


def _count_values(raw: bytes) -> tuple[int, int, int]:
    """Count the containers, items and fields in JSON text, by its punctuation outside strings."""
    containers = commas = colons = in_string = 0
    escape = b""
    for start in range(0, len(raw), _SLICE_BYTES):
        text = (escape + raw[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.replace(b'\\"', b"").translate(None, _NOT_MARKS).split(b'"')
        marks = b"".join(pieces[in_string::2])
        in_string = (in_string + len(pieces) - 1) % 2
        containers += marks.count(b"[") + marks.count(b"{")
        commas += marks.count(b",")
        colons += marks.count(b":")
    return containers, commas - colons, colons
