"""Adapts the keywords for numbers and strings. What llguidance cannot take is `UNENFORCED`."""

import math

from corral.gateway.constraints.probing import json_lark, means_unsatisfiable, schema_fault
from corral.gateway.constraints.rehearsal import is_too_complex
from corral.gateway.constraints.schema import formats, patterns
from corral.gateway.constraints.schema.vocabulary import (
    BOUNDS,
    MAX_EXACT,
    UNENFORCED,
    Keywords,
    listed_values,
    pick,
)

# llguidance cannot count further, and no answer is that long.
_MAX_LENGTH = 2**31 - 1
_NEAR_ZERO = 1e-20
# Few strings that follow a pattern get this long.
_RARE_LENGTH = 32


def adapt_number(schema: Keywords) -> Keywords:
    """Return the schema's bounds and `multipleOf`."""
    bounds = {keyword: _safe_bound(keyword, schema) for keyword in BOUNDS if keyword in schema}
    number = {"type": "integer" if schema.get("type") == "integer" else "number", **bounds}
    step = pick(schema, ["multipleOf"])
    if step and not schema_fault(number | step):
        return bounds | step
    has_fractions = any(bound % 1 for bound in bounds.values())
    if has_fractions and (fault := schema_fault(number)) and not means_unsatisfiable(fault):
        return {UNENFORCED: True}
    return bounds | {UNENFORCED: bool(step)}


def _safe_bound(keyword: str, schema: Keywords) -> float:
    """Return a bound, moved inward where llguidance would let a wrong number through."""
    side = BOUNDS[keyword]
    bound: float = side * min(side * schema[keyword], MAX_EXACT)
    is_exclusive = keyword.startswith("exclusive") and schema.get("type") != "integer"
    if is_exclusive and not bound % 1 and side * bound <= 0:
        # It lets 1 pass for "above 1 and up to 1.5", and likewise any whole bound nearer to zero.
        return math.nextafter(bound, -side * math.inf) if bound else -side * _NEAR_ZERO
    return bound


def adapt_string(schema: Keywords) -> Keywords:
    """Return the schema's lengths, format and pattern. Several patterns stand in an `allOf`."""
    adapted = pick(schema, ["minLength", "maxLength", "format"])
    if adapted.get("maxLength", 0) > _MAX_LENGTH:
        del adapted["maxLength"]
    needed = formats.corrections(schema.get("format", ""))
    if "pattern" not in schema:
        return _with_patterns(adapted, needed)
    translation = patterns.translate(schema["pattern"])
    needed += translation.patterns
    whole = _with_patterns(adapted, needed)
    # Intersections are what costs. The pattern's main part is the last, and always stays.
    while len(adapted) + len(needed) > 1 and _is_too_complex(adapted, needed):
        if adapted.get("maxLength", 0) >= _RARE_LENGTH:
            del adapted["maxLength"]
        elif adapted.get("minLength", 0) >= _RARE_LENGTH:
            del adapted["minLength"]
        elif len(needed) > 1:
            del needed[-2]
        else:
            adapted.popitem()
    kept = _with_patterns(adapted, needed)
    return kept | {UNENFORCED: translation.is_looser or kept != whole}


def contradicts_format(schema: Keywords) -> bool:
    """Return whether a string's other keywords leave no value that has its known format."""
    texts = [each for each in listed_values(schema) or () if isinstance(each, str)]
    if not (texts or pick(schema, ["pattern", "minLength", "maxLength"])):
        return False
    adapted = adapt_string(schema) | ({"enum": texts} if texts else {})
    adapted.pop(UNENFORCED, None)
    return means_unsatisfiable(schema_fault({"type": "string"} | adapted))


def _with_patterns(keywords: Keywords, needed: list[str]) -> Keywords:
    others = {"allOf": [{"pattern": each} for each in needed[:-1]]} if len(needed) > 1 else {}
    return keywords | ({"pattern": needed[-1]} if needed else {}) | others


def _is_too_complex(keywords: Keywords, needed: list[str]) -> bool:
    return is_too_complex(json_lark({"type": "string"} | _with_patterns(keywords, needed)))
