"""Reads and writes JSON so that each number keeps the digits that it was written with."""

import json
import math
import re
from typing import Any

# Python's readers end a line at each of these, and json leaves them as they are.
_LINE_SEPARATORS = re.compile("[\x85\u2028\u2029]")


class _WrittenNumber(float):
    """A number that Python would write in another way."""

    literal: str


def parse_decimal(literal: str) -> float:
    """Parse a number with a fraction or an exponent, as `parse_float` of a JSON decoder."""
    if repr(float(literal)) == literal:
        return float(literal)
    number = _WrittenNumber(literal)
    number.literal = literal
    return number


def to_json(value: Any) -> str:
    """Return a value as JSON. That has no NaN or Infinity, so those are written as text."""
    match value:
        case _WrittenNumber():
            return value.literal
        case float() if not math.isfinite(value):
            return f'"{json.dumps(value)}"'
        case dict():
            pairs = (f"{to_json(key)}: {to_json(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        case list():
            return f"[{', '.join(map(to_json, value))}]"
    return json.dumps(value, ensure_ascii=False)


def to_json_line(value: Any) -> str:
    """Return a value as JSON that every reader takes for one line."""
    escaped = _LINE_SEPARATORS.sub(lambda found: f"\\u{ord(found[0]):04x}", to_json(value))
    return f"{escaped}\n"
