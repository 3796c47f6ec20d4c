"""Packs reasoning into an opaque field, which clients send back although they drop its text.

It is encoded and not encrypted: whoever gets it could have asked for the reasoning itself. So any
gateway reads it, with no key to share.
"""

import base64

_PREFIX = "corral.v1."


def encode_reasoning(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def decode_reasoning(encoded: str) -> str | None:
    """Return the reasoning, or None if the field is another server's or is damaged."""
    if not encoded.startswith(_PREFIX):
        return None
    try:
        return base64.b64decode(encoded.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return None
