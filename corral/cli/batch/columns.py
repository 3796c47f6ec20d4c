"""Turns results into the columns that are added to the input's."""

from collections.abc import Iterable
from typing import Any

from corral.cli.batch.results import Result
from corral.records.columns import free_name

Column = tuple[str, list[Any]]
"""A name, and a value for each record."""


def embedding_columns(results: list[Result]) -> list[Column]:
    """Return the columns for an embedding model."""
    return [("embedding", [result.answer for result in results]), _column("error", results)]


def answer_columns(results: list[Result], spread: dict[str, Any] | None) -> list[Column]:
    """Return the columns for generated answers.

    With the schema in `spread`, each property of an answer that is an object has a column.
    """
    return [
        *([_column("answer", results)] if spread is None else _property_columns(results, spread)),
        *(
            _column(name, results)
            for name in ("reasoning", "tool_calls")
            if any(getattr(result, name) for result in results)
        ),
        _column("finish_reason", results),
        _column("error", results),
    ]


def free_names(columns: list[Column], taken: Iterable[str]) -> list[str]:
    """Return a name for each column that neither the input nor another of them has."""
    names: list[str] = []
    # Backwards, so that `error` is the record's error even if the schema has such a property.
    for name, _ in reversed(columns):
        names.insert(0, free_name(name, [*taken, *names]))
    return names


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
    return columns + [("answer", others)] * any(other is not None for other in others)
