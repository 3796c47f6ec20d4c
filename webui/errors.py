"""Explains errors to a visitor, who has a page and no command line."""

import re

from corral.client.errors import ConnectionBroken, StreamCut, UnexpectedReply, Unreachable
from corral.errors import CorralError

LABELS = {
    "temperature": "Temperature",
    "top_p": "Top p",
    "max_tokens": "Max tokens",
    "structured_outputs.choice": "The list of choices",
    "structured_outputs.regex": "The regex",
    "structured_outputs.json": "The JSON Schema",
    "options": "Options",
}
"""What the page calls a request's fields."""

_PART = r"messages\[\d+\]\.content\[\d+\][\w.]*"
# The gateway's words for a program or an operator, and the page's for a visitor.
_REWORDINGS = {
    rf"The image {_PART}": "An attached image",
    rf'(?<=") in {_PART}': "",
    rf"(The file )?{_PART}": "An attachment",
    r" \(--[\w-]+\)| `corral [^.]{0,200}\.": "",
    r", or [^.,]{0,200}(, as in)? --encoding[^.]{0,200}(?=\.)": "",
    r"(?<=no chat template\. ).*": "Pick another one.",
    r", which is only for echo.*": "; use at least 1, or leave it empty.",
    r"(?<=has not answered yet\.)": " Press Retry under it, or ask something else.",
}
_RENEWAL = re.compile(r"(?<=It renews in )(\d+) s\b")
_PERIODS = (("days", 86400), ("hours", 3600), ("minutes", 60))


def duration(seconds: int) -> str:
    """Return a time span in the largest unit of which it has at least two."""
    for name, length in _PERIODS:
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {name}"
    return f"{seconds} s"


def is_lost_connection(error: CorralError) -> bool:
    return isinstance(error, Unreachable | ConnectionBroken | UnexpectedReply | StreamCut)


def explain(error: CorralError, *, has_key: bool = True) -> str:
    """Return what the page says about an error. It stays true after the cause has passed."""
    if is_lost_connection(error):
        return "The gateway did not answer. Try again."
    message = _RENEWAL.sub(lambda found: duration(int(found[1])), str(error))
    for pattern, words in _REWORDINGS.items():
        message = re.sub(pattern, words, message)
    match error:
        case CorralError(code="invalid_api_key"):
            cause = message if has_key else "This gateway needs an API key."
            return f"{cause} Enter yours under Key, at the top of the page."
        case CorralError(code="context_length_exceeded"):
            return f"The context is full. {message}"
    for field, label in LABELS.items():
        if (error.param or "").startswith(field):
            named = message.replace(field, label, 1) if message.startswith(field) else ""
            return (named or f"{label}: {message}").replace(field, label.lower())
    return message
