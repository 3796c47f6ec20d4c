"""Reads the files in which people keep prompts, conversations and question-and-answer records."""

from collections.abc import Sequence
from pathlib import Path

from corral.records.columns import missing_columns
from corral.records.decoding import decode
from corral.records.record import Record, RecordError, UnknownColumn, make_record
from corral.records.structured import read_json, read_yaml
from corral.records.tables import read_table

__all__ = [
    "FORMATS",
    "Record",
    "RecordError",
    "UnknownColumn",
    "column_names",
    "format_of",
    "read_records",
]


def _read_text(text: str, columns: Sequence[str] | None = None) -> list[Record]:
    return [make_record(text, line=1)]


_READERS = {"text": _read_text, "json": read_json, "yaml": read_yaml, "csv": read_table}
FORMATS = tuple(_READERS)
_SUFFIXES = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".yaml", ".yml"), "yaml"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
}


def read_records(
    name: str,
    content: bytes,
    format: str | None = None,
    encoding: str | None = None,
    columns: Sequence[str] | None = None,
) -> list[Record]:
    """Return the records of the file called `name`. A file of an unknown kind is one text.

    With `columns`, the file must have those and may have any others, and only the records' `fields`
    are read. A name that it lacks raises `UnknownColumn`, whose message leaves out the file's name.
    """
    read = _READERS[format_of(name, format)]
    try:
        records = read(decode(content, encoding), columns)
    except UnknownColumn:
        raise
    except RecordError as error:
        raise RecordError(f"{name}, {error}") from error
    except RecursionError as error:
        raise RecordError(f"{name} is nested too deeply to be a file of records.") from error
    if not records:
        raise RecordError(f"{name} holds no records.")
    if columns and (missing := missing_columns(columns, found := column_names(records))):
        raise UnknownColumn(missing[0], found)
    return records


def format_of(name: str, format: str | None = None) -> str:
    """Return the format that was asked for, or else the one that the file's name says."""
    return format or _SUFFIXES.get(Path(name).suffix.lower(), "text")


def column_names(records: Sequence[Record]) -> list[str]:
    """Return the names of all the records' fields, in the order in which they first appear."""
    return list(dict.fromkeys(name for record in records for name in record.fields))
