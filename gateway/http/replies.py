"""JSON replies."""

from typing import Any

from msgspec import json
from starlette.responses import Response

encode = json.Encoder().encode


def json_reply(content: Any, status: int = 200) -> Response:
    """Return `content` as JSON, without the second validation that FastAPI would give it."""
    return Response(encode(content), status, media_type="application/json")
