"""Reads a record's result from a batch's output or error file, and turns results into columns."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from corral.records.columns import FreeNames
from corral.records.exact_json import parse_decimal

Column = tuple[str, list[Any]]
"""A name, and a value for each record."""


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
    reasoning = message.get("reasoning_content")
    ignored = line["response"].get("ignored", ())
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


def embedding_columns(results: list[Result]) -> list[Column]:
    """Return the columns for an embedding model."""
    return [("embedding", [result.answer for result in results]), _column("error", results)]


def answer_columns(results: list[Result], spread: dict[str, Any] | None) -> list[Column]:
    """Return the columns for generated answers.

    With the schema in `spread`, each property of an answer that is an object has a column.
    """
    columns = [_column("answer", results)] if spread is None else _property_columns(results, spread)
    for name in ("reasoning", "tool_calls"):
        if any(getattr(result, name) for result in results):
            columns.append(_column(name, results))
    return [*columns, _column("finish_reason", results), _column("error", results)]


def free_names(columns: list[Column], taken: Iterable[str]) -> list[str]:
    """Return a name for each column that neither the input nor another of them has."""
    free = FreeNames(taken)
    # Backwards, so that `error` is the record's error even if the schema has such a property.
    return [free.take(name) for name, _ in reversed(columns)][::-1]


def _column(name: str, results: list[Result]) -> Column:
    return name, [getattr(result, name) for result in results]


def _property_columns(results: list[Result], schema: dict[str, Any]) -> list[Column]:
    """Return a column for each property, and `answer` for those answers that are not objects."""
    objects = [result.answer if isinstance(result.answer, dict) else {} for result in results]
    others = [None if isinstance(result.answer, dict) else result.answer for result in results]
    declared = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    names = dict.fromkeys(name for properties in (declared, *objects) for name in properties)
    columns = [(name, [properties.get(name) for properties in objects]) for name in names]
    if not columns:
        return [_column("answer", results)]
    if any(other is not None for other in others):
        columns.append(("answer", others))
    return columns
