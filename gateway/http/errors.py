"""Writes errors in the form that each dialect's clients expect."""

from http import HTTPStatus
from typing import Any, NoReturn

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response

from corral.errors import ContextLengthExceeded, CorralError, quote
from corral.gateway.http.bodies import explain
from corral.gateway.http.replies import json_reply

_ERROR_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: ErrorDetail


def openai_error(error: CorralError) -> dict[str, Any]:
    usual = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _ERROR_KINDS.get(error.status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def anthropic_error(error: CorralError) -> dict[str, Any]:
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    kind = _ANTHROPIC_KINDS.get(error.status) or _ERROR_KINDS.get(error.status, usual)
    # The body has no code, so clients know this error by Anthropic's words.
    opening = "prompt is too long: " if isinstance(error, ContextLengthExceeded) else ""
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}"}}


def error_reply(error: CorralError, path: str, headers: Headers) -> Response:
    """Return the error in the request's dialect. Both dialects have models and files."""
    is_shared = path.startswith(("/v1/models", "/v1/files"))
    is_anthropic = path.startswith("/v1/messages") or (is_shared and "anthropic-version" in headers)
    body = anthropic_error(error) if is_anthropic else openai_error(error)
    reply = json_reply(body, error.status)
    if error.retry_after:
        reply.headers["retry-after"] = str(error.retry_after)
    if error.status == 401:
        reply.headers["www-authenticate"] = "Bearer"
    return reply


async def reraise_http_exception(request: Request, cause: Exception) -> NoReturn:
    """Turn an `HTTPException`, such as the router's 404 or 405, into an error of Corral's."""
    assert isinstance(cause, HTTPException)
    allowed = (cause.headers or {}).get("Allow")
    if allowed or "route" not in request.scope:
        path = request.scope["path"]
        advice = f"Use {allowed}." if allowed else _advice_on(path)
        error = CorralError(f"There is no route {request.method} {quote(path)}. {advice}")
        error.code = "unknown_route"
    else:
        error = CorralError(cause.detail)
        error.code = HTTPStatus(cause.status_code).name.lower()
    error.status = cause.status_code
    raise error


def _advice_on(path: str) -> str:
    if path.startswith("/v1/v1/"):
        return "This client adds /v1 itself, so take that off its base URL."
    if path.startswith("/v1/"):
        return "/openapi.json lists the routes that Corral has."
    return "OpenAI clients need a base URL that ends in /v1."


async def reraise_validation_error(request: Request, cause: Exception) -> NoReturn:
    """Turn FastAPI's 422 for a parameter of the URL or a header into a 400 of Corral's."""
    assert isinstance(cause, RequestValidationError)
    first = cause.errors()[0]
    name = first["loc"][:2][-1]  # A location starts with "query" or the like, and then the name.
    raise explain({name: first["input"]}, [first | {"loc": (name,)}])
