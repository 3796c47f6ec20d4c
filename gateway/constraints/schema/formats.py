"""The values of `format` that are enforced. Any other is an annotation."""

import json

from corral.gateway.constraints.probing import accepts, json_lark

KNOWN = frozenset(
    {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"}
)

# llguidance allows the year 0, 29 February in any year, and a leap second in any minute.
_YEAR = "(?:[1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = f"(?:{_YEAR}-(?:(?:0[^2]|1.)-..|02-(?:[01].|2[0-8]))|(?:..{_FOURTH}|{_FOURTH}00)-02-29)"
_SECOND = "..:..:[0-5]"
_CORRECTIONS = {"date": f"^{_DAY}", "time": f"^{_SECOND}", "date-time": f"^{_DAY}.{_SECOND}"}


def corrections(name: str) -> list[str]:
    """Return the patterns that a string must match besides llguidance's own for the format."""
    return [_CORRECTIONS[name]] if name in _CORRECTIONS else []


def conforms(text: str, name: str) -> bool:
    """Return whether a text has the format. It asks the grammar, so the two cannot disagree."""
    patterns = [{"pattern": pattern} for pattern in corrections(name)]
    schema = {"type": "string", "format": name, "allOf": patterns}
    return accepts(json_lark(schema), json.dumps(text, ensure_ascii=False))
