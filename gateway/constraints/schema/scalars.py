"""Adapts the keywords for numbers and strings. What llguidance cannot take is `UNENFORCED`."""

from corral.gateway.constraints.probing import means_unsatisfiable, schema_fault
from corral.gateway.constraints.schema import formats, patterns
from corral.gateway.constraints.schema.vocabulary import (
    BOUNDS,
    MAX_EXACT,
    UNENFORCED,
    Keywords,
    pick,
)

# llguidance cannot count further, and no answer is that long.
_MAX_LENGTH = 2**31 - 1


def adapt_number(schema: Keywords) -> Keywords:
    """Return the schema's bounds and `multipleOf`."""
    bounds = {
        # Inward, so what is generated is still valid.
        keyword: side * min(side * schema[keyword], MAX_EXACT)
        for keyword, side in BOUNDS.items()
        if keyword in schema
    }
    number = {"type": "integer" if schema.get("type") == "integer" else "number", **bounds}
    step = pick(schema, ["multipleOf"])
    if step and not schema_fault(number | step):
        return bounds | step
    if bounds and (fault := schema_fault(number)) and not means_unsatisfiable(fault):
        return {UNENFORCED: True}
    return bounds | {UNENFORCED: bool(step)}


def adapt_string(schema: Keywords) -> Keywords:
    """Return the schema's lengths, format and pattern. Several patterns stand in an `allOf`."""
    adapted = pick(schema, ["minLength", "maxLength", "format"])
    if adapted.get("maxLength", 0) > _MAX_LENGTH:
        del adapted["maxLength"]
    needed = formats.corrections(schema.get("format", ""))
    if "pattern" in schema:
        translation = patterns.translate(schema["pattern"])
        needed += translation.patterns
        adapted[UNENFORCED] = translation.is_looser
    if needed:
        adapted["pattern"] = needed.pop()
    if needed:
        adapted["allOf"] = [{"pattern": pattern} for pattern in needed]
    return adapted
