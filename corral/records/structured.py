"""Reads records from JSON, JSON Lines and YAML."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from corral.errors import quote
from corral.records.columns import matching_columns, missing_columns
from corral.records.exact_json import parse_decimal
from corral.records.record import (
    Record,
    RecordError,
    is_conversation,
    make_record,
    make_row,
    own_fields,
    standard_name,
    without_repeats,
)
from corral.records.yaml_text import check_is_whole, load_documents

# Joining files that each begin with a byte-order mark leaves marks between the values.
_GAP = re.compile(r"[\s\ufeff]*")
_ARRAY_GAP = re.compile(r"[\s,]*")


def read_json(text: str, columns: Sequence[str] | None = None) -> list[Record]:
    """Read records from any number of JSON values in a row, which also covers JSON Lines."""
    make = make_record if columns is None else make_row
    records: list[Record] = []
    for value, start, end, line in _json_values(text, 0, len(text), 1, _GAP):
        if _is_list_of_records(value, columns):
            items = _json_values(text, start + 1, end - 1, line, _ARRAY_GAP)
            records += (make(item, item_line) for item, _, _, item_line in items)
        else:
            is_alone = not records and bool(_GAP.fullmatch(text, end))
            records += _records_in(value, line, columns, is_alone)
    return records


def read_yaml(text: str, columns: Sequence[str] | None = None) -> list[Record]:
    documents = load_documents(text)
    records: list[Record] = []
    for document in documents:
        records += _records_in(document, 1, columns, is_alone=len(documents) == 1)
    for record in records:
        for name, value in record.fields.items():
            is_used = matching_columns(name, columns) if columns else standard_name(name)
            if is_used:
                check_is_whole(value)
    return records


def _records_in(
    value: Any, line: int, columns: Sequence[str] | None, is_alone: bool
) -> Iterator[Record]:
    """Yield the records of one top-level value. `is_alone` says that the file has no other."""
    make = make_record if columns is None else make_row
    key = _key_of_records(value) if isinstance(value, dict) else None
    if key and columns:
        # The object may itself be a record that holds a list, such as a post with its comments.
        outer, inner = _count_columns(columns, [value]), _count_columns(columns, value[key])
        if outer > inner or (outer == inner and not is_alone):
            key = None
    items = value[key] if key else value
    if not _is_list_of_records(items, columns):
        items = [items]
    # InstructLab's other keys are known to be about the file.
    beside = tuple(name for name in value if name != key) if key and key != "seed_examples" else ()
    for number, item in enumerate(items, 1):
        try:
            record = make(item, getattr(item, "line", line))
        except RecordError as error:
            raise (
                RecordError(f"{error} (Item {number} of {quote(key)}.)") if key else error
            ) from None
        yield replace(record, uncounted=record.uncounted + beside) if number == 1 else record


def _is_list_of_records(value: Any, columns: Sequence[str] | None) -> bool:
    """Say whether a value is a list, and not one chat. Rows of staff also have a `role`."""
    return isinstance(value, list) and (
        not is_conversation(value) or bool(columns and _count_columns(columns, value))
    )


def _count_columns(columns: Sequence[str], items: Iterable[Any]) -> int:
    """Return how many of the columns the items have."""
    names = {name for item in items for name in own_fields(item)}
    return len(columns) - len(missing_columns(columns, names))


def _key_of_records(value: dict[str, Any]) -> str | None:
    """Return the key of a list of records, such as InstructLab's `seed_examples`, or None."""
    lists = [
        key
        for key, item in value.items()
        if isinstance(item, list)
        and (len(value) == 1 or any(isinstance(part, dict) for part in item))
    ]
    if examples := [key for key in lists if key.casefold() == "seed_examples"]:
        return examples[0]
    listed = set(lists)
    is_record = any(
        standard_name(key) and (key not in listed or standard_name(key) != "question")
        for key in value
    )
    return lists[0] if len(lists) == 1 and not is_record else None


def _json_values(
    text: str, at: int, stop: int, line: int, gap: re.Pattern[str]
) -> Iterator[tuple[Any, int, int, int]]:
    """Yield each value between two offsets, with its start, its end and its line."""
    decoder = json.JSONDecoder(
        object_pairs_hook=lambda pairs: without_repeats(pairs, line), parse_float=parse_decimal
    )
    counted = at
    while (at := gap.match(text, at).end()) < stop:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            begun = f", in the value that starts on line {line}" if error.lineno != line else ""
            problem = error.msg.removesuffix(" at")
            raise RecordError.at(
                error.lineno, f"not valid JSON: {problem} (column {error.colno}){begun}."
            ) from error
        except ValueError as error:
            raise RecordError.at(line, "a number is too long to read.") from error
        yield value, at, end, line
        at = end
