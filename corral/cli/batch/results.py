"""Reads a record's result from a line of a batch's output or error file."""

import json
import re
from dataclasses import dataclass
from typing import Any

from corral.records.exact_json import parse_decimal


@dataclass(frozen=True, slots=True)
class Result:
    """What became of one record. It has failed if it has an `error`."""

    answer: Any = None
    """The text, the value that follows the schema, or the embedding."""
    finish_reason: str | None = None
    error: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None
    ignored: tuple[str, ...] = ()
    """What the gateway accepted of the request but did not use."""


SKIPPED = Result(finish_reason="skipped")
"""The result of a record that has nothing to send."""


def read_result(line: dict[str, Any], revision: str, *, as_json: bool) -> Result:
    """Return the result in one line. With `as_json`, an answer that does not parse has failed."""
    body = (line.get("response") or {}).get("body") or {}
    if error := body.get("error") or line.get("error"):
        return Result(error=without_line_number(error["message"]))
    if body.get("system_fingerprint") != revision:
        return Result(error="Another revision had taken the model's name when this record ran.")
    if "data" in body:
        return Result(body["data"][0]["embedding"])
    choice = body["choices"][0]
    message = choice.get("message") or {"content": choice["text"]}
    answer, calls = message.get("content"), message.get("tool_calls")
    if as_json and not calls:
        answer, error = _parse(answer or "", choice["finish_reason"])
    reasoning, ignored = message.get("reasoning_content"), line["response"].get("ignored", ())
    return Result(answer, choice["finish_reason"], error, reasoning, calls, tuple(ignored))


def without_line_number(message: str) -> str:
    """Remove the number of a line in the uploaded file, which is not its line in the user's."""
    return re.sub(r"^Line \d+: ", "", message)


def _parse(text: str, finish_reason: str) -> tuple[Any, str | None]:
    """Return an answer's value and no error, or else its text and why it has no value."""
    # Checked first, because the beginning of a number would parse.
    if finish_reason == "length":
        return text, "The JSON was cut at the token limit. Raise --max-tokens."
    try:
        return json.loads(text, parse_float=parse_decimal), None
    except (ValueError, RecursionError) as error:
        return text, f"The answer is not valid JSON: {error}."
