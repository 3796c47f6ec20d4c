"""Reads the file of records and the schema."""

import json
from collections.abc import Callable
from typing import Any

from corral.cli.batch.template import PromptTemplate
from corral.cli.files import read_file
from corral.errors import SetupError, quote
from corral.records import Contents, RecordError, UnknownColumn, column_names
from corral.records.columns import list_columns
from corral.records.decoding import decode

_CONSTRAINING = (
    "type",
    "properties",
    "items",
    "enum",
    "const",
    "pattern",
    "$ref",
    "anyOf",
    "oneOf",
    "allOf",
)


def parse_contents(
    name: str, read: Callable[..., Contents], template: PromptTemplate | None
) -> Contents:
    """Read a file's records: any rows for a template, or else what `corral count` reads."""
    if template is None:
        try:
            return read()
        except RecordError as error:
            if _has_rows(read):
                raise RecordError(
                    f"{error} For columns of any name, pass a --prompt that has them in braces."
                ) from error
            raise
    try:
        contents = read(columns=template.columns)
    except UnknownColumn as error:
        braced = f"{{{error.name}}}"
        raise RecordError(
            f"{name}: {error} Correct {braced} in --prompt, or write \\{braced} to send it as text."
        ) from error
    if not template.columns:
        raise SetupError(
            "--prompt names no column, so every record would get the same prompt. Write a "
            f"column's name in braces. {name} has: {list_columns(column_names(contents.records))}."
        )
    return contents


def read_schema(name: str) -> dict[str, Any]:
    """Return the JSON Schema in a file, which may be wrapped as in OpenAI's `response_format`."""
    content = read_file(name)
    try:
        schema = json.loads(decode(content))
    except (ValueError, RecursionError, RecordError) as error:
        raise SetupError(f"--schema {name} is not valid JSON: {error}") from error
    # Taken for a schema itself, the wrapper would allow any answer.
    for wrapper in ("response_format", "json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if not isinstance(schema, dict):
        raise SetupError(
            f'--schema {name} should hold a JSON Schema, such as {{"type": "object"}}; '
            f"it holds {quote(schema)}."
        )
    if schema and not schema.keys() & _CONSTRAINING:
        raise SetupError(
            f"--schema {name} has none of the keywords {', '.join(_CONSTRAINING)}, so it does not "
            'describe an answer. Write an object as {"type": "object", "properties": {...}}.'
        )
    return schema


def _has_rows(read: Callable[..., Contents]) -> bool:
    try:
        return bool(read(columns=()).records)
    except RecordError:
        return False
