"""JSON bodies and errors."""

from typing import Any

from msgspec import json
from starlette.responses import Response

from corral.errors import ContextLengthExceeded, CorralError

encode = json.Encoder().encode

_ERROR_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def json_reply(content: Any, status: int = 200) -> Response:
    return Response(encode(content), status, media_type="application/json")


def openai_error(error: CorralError) -> dict[str, Any]:
    kind = _ERROR_KINDS.get(
        error.status, "invalid_request_error" if error.status < 500 else "server_error"
    )
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def anthropic_error(error: CorralError) -> dict[str, Any]:
    kinds = {
        **_ERROR_KINDS,
        404: "not_found_error",
        413: "request_too_large",
        503: "overloaded_error",
    }
    kind = kinds.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    # The body has no code, so clients know this error by Anthropic's words.
    opening = "prompt is too long: " if isinstance(error, ContextLengthExceeded) else ""
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}"}}


def error_reply(error: CorralError, path: str) -> Response:
    body = anthropic_error if path.startswith("/v1/messages") else openai_error
    reply = json_reply(body(error), error.status)
    if error.retry_after:
        reply.headers["retry-after"] = str(error.retry_after)
    if error.status == 401:
        reply.headers["www-authenticate"] = "Bearer"
    return reply
