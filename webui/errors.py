"""Explains errors to a visitor, who has a page and no command line."""

from corral.client.errors import ConnectionBroken, StreamCut, UnexpectedReply, Unreachable
from corral.errors import CorralError, Unavailable

NO_MODEL = "No model is ready yet. Models appear here by themselves once a worker is up."
NO_ANSWER = "The gateway does not answer. This page will keep trying."


def explain(error: CorralError) -> str:
    """Return what the page says about an error."""
    match error:
        case Unreachable() | ConnectionBroken() | UnexpectedReply():
            return NO_ANSWER
        case StreamCut():
            return "The gateway went away in the middle of the answer."
        case CorralError(code="invalid_api_key"):
            return "This gateway needs a valid API key. Enter yours at the top of the page."
        case CorralError(code="context_length_exceeded"):
            return f"The context is full. Start a new chat, or shorten the text. {error}"
    return str(error)


def require_model(model: str | None) -> str:
    """Return the value of a model picker, which is empty until a model is ready."""
    if not model:
        raise Unavailable(NO_MODEL)
    return model
