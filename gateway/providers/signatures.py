"""Carries Gemini's signature of a tool call in the call's id, which every client sends back.

Gemini refuses a call in the history that comes without it, and no dialect has a field for it.
"""

import base64

_MARK = "__signed__"


def with_signature(call_id: str, signature: str) -> str:
    return call_id + _MARK + base64.urlsafe_b64encode(signature.encode()).decode().rstrip("=")


def split_signature(call_id: str) -> tuple[str, str]:
    """Return the provider's own id of a call, and its signature or ""."""
    own, _, encoded = call_id.partition(_MARK)
    try:
        return own, base64.urlsafe_b64decode(f"{encoded}==").decode()
    except ValueError:
        return call_id, ""
