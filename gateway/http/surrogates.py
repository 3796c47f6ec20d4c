"""Finds half of a UTF-16 surrogate pair in a request's JSON, which no text can hold."""

import json
import re
from collections.abc import Iterator
from typing import Any

from corral.errors import InvalidRequest
from corral.validation import field_name

_SURROGATE = re.compile("[\ud800-\udfff]")


def refuse_half_pairs(raw: bytes) -> None:
    """Name the first string with half a surrogate pair. msgspec's error hides field and cause."""
    try:
        data = json.loads(raw.decode("utf-8-sig"))  # Python's own parser takes such strings.
    except (ValueError, RecursionError):
        return
    location: list[str | int] = []
    for text in _strings(data, location):
        if half := _SURROGATE.search(text):
            param = field_name(location).encode(errors="backslashreplace").decode()
            raise InvalidRequest(
                f"{param} has \\u{ord(half[0]):04x}, which is half of a "
                "UTF-16 surrogate pair. It is left when a string is cut in the middle of a "
                "character, such as an emoji.",
                param=param,
            )


def _strings(data: Any, location: list[str | int]) -> Iterator[str]:
    """Yield every string and key in JSON data, with `location` set to where it stands."""
    levels = [_members(data)]
    while levels:
        if (member := next(levels[-1], None)) is None:
            levels.pop()
            continue
        location[len(levels) - 1 :] = member[:1]
        yield from (each for each in member if isinstance(each, str))
        if isinstance(member[1], dict | list):
            levels.append(_members(member[1]))


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        return iter(value.items())
    return enumerate(value if isinstance(value, list) else ())
