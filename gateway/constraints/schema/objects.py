"""Adapts the keywords for objects. What llguidance cannot take is `UNENFORCED`.

Subschemas are moved and combined here, but not rewritten.
"""

import math

from corral.gateway.constraints.probing import means_unsatisfiable, schema_fault
from corral.gateway.constraints.schema import patterns
from corral.gateway.constraints.schema.document import SchemaDocument
from corral.gateway.constraints.schema.matching import matches
from corral.gateway.constraints.schema.vocabulary import UNENFORCED, Keywords, Node, pick

# Asking for one of the optional properties repeats them all for each.
_MAX_OPTIONAL = 32


def adapt_members(schema: Keywords, document: SchemaDocument) -> Keywords:
    """Return the keywords that say which properties there are, and what each holds."""
    adapted = pick(schema, ["properties", "required", "additionalProperties"])
    by_pattern: dict[str, Node] = {}
    for pattern, member in schema.get("patternProperties", {}).items():
        names = [name for name in document.property_names if matches(pattern, name)]
        if _matches_only(pattern, names):
            # llguidance would let a further key begin, and then find none that is left.
            listed = adapted.get("properties", {})
            both = {name: {"allOf": [listed.get(name, True), member]} for name in names}
            adapted["properties"] = listed | both
        else:
            by_pattern[pattern] = member
    if not by_pattern:
        return adapted
    if (translated := _translated(by_pattern)) is not None:
        return adapted | {"patternProperties": translated}
    options = [*by_pattern.values(), schema.get("additionalProperties", True)]
    return adapted | {"additionalProperties": {"anyOf": options}, UNENFORCED: True}


def adapt_counts(schema: Keywords) -> Keywords:
    """Return the keywords for `minProperties` and `maxProperties`."""
    required, listed = set(schema.get("required", ())), schema.get("properties", {})
    optional = [name for name in listed if name not in required and listed[name] is not False]
    additional = schema.get("additionalProperties")
    only_listed = not schema.get("patternProperties") and not isinstance(additional, dict)
    is_closed = only_listed and additional is False
    counts = pick(schema, ["minProperties", "maxProperties"])
    if counts.get("minProperties", math.inf) <= len(required):
        del counts["minProperties"]
    if is_closed and counts.get("maxProperties", -1) >= len(required) + len(optional):
        del counts["maxProperties"]
    missing = counts.get("minProperties", 0) - len(required)
    outline = {"properties": dict.fromkeys(listed, True), "required": list(required)}
    fault = counts and schema_fault(outline | counts | {"additionalProperties": not is_closed})
    if not fault:
        # An unlisted key may come twice, and then counts once.
        return counts | {UNENFORCED: missing > 1}
    if missing > 0 and 0 < len(optional) <= _MAX_OPTIONAL and only_listed:
        # Stricter for an open object: one of the properties must be a listed one.
        one_more = [{"required": [name]} for name in optional]
        return {"anyOf": one_more, UNENFORCED: missing > 1 or "maxProperties" in counts}
    return {UNENFORCED: True}


def spell_keys_plainly(schema: Keywords) -> Keywords:
    r"""Return a rewritten object's keywords in a form that allows each key only one spelling.

    llguidance lets an additional key have \u escapes. With them it could spell a listed key, or one
    that a pattern matches, and so escape that key's schema. A key under a pattern has no escapes.
    """
    additional = schema.get("additionalProperties", True)
    names = [*schema.get("properties", ())]
    if "minProperties" in schema:  # A second spelling would count as another property.
        names += schema.get("required", ())
    # A control character has two spellings even under a pattern.
    has_controls = any(char < " " for name in names for char in name)
    if additional is False:
        return schema | {UNENFORCED: has_controls and "patternProperties" in schema}
    if not (names or "patternProperties" in schema):
        return schema
    if additional is not True or "patternProperties" in schema or has_controls:
        return schema | {UNENFORCED: True}
    return schema | {"patternProperties": {"": True}, "additionalProperties": False}


def _matches_only(pattern: str, names: list[str]) -> bool:
    """Return whether the pattern matches no key but these."""
    others = [f"^(?!{patterns.literal(name)}$)" for name in names if len(names) <= 64]
    translations = map(patterns.translate, [pattern, *others])
    needed = [{"pattern": each} for translation in translations for each in translation.patterns]
    return bool(needed) and means_unsatisfiable(schema_fault({"type": "string", "allOf": needed}))


def _translated(by_pattern: dict[str, Node]) -> dict[str, Node] | None:
    """Return `patternProperties` for llguidance, if its patterns are plain and never overlap."""
    translated = {}
    for pattern, member in by_pattern.items():
        translation = patterns.translate(pattern)
        if translation.is_looser or len(translation.patterns) != 1:
            return None
        translated[translation.patterns[0]] = member
    clash = schema_fault({"patternProperties": dict.fromkeys(translated, True)})
    return None if clash or len(translated) < len(by_pattern) else translated
