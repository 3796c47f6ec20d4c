"""A line's result, as it stands in a batch's output file or its error file."""

import secrets
from typing import Any

from corral.gateway.http.replies import encode
from corral.gateway.jobs.batch_state import LineError


def line_error(number: int, code: str, problem: str, param: str | None = None) -> LineError:
    return LineError(code, f"Line {number}: {problem}", param, number)


def encode_result(
    number: int,
    custom_id: str | None,
    response: dict[str, Any] | None = None,
    error: LineError | None = None,
) -> bytes:
    result = {"id": f"batch_req_{secrets.token_hex(12)}", "custom_id": custom_id, "line": number}
    return encode(result | {"response": response, "error": error}) + b"\n"
