"""Reads the files in which people keep prompts, conversations and question-and-answer records."""

import codecs
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from corral.records.columns import missing_columns
from corral.records.decoding import decode
from corral.records.record import Contents, Record, RecordError, UnknownColumn, make_record
from corral.records.structured import read_json, read_yaml
from corral.records.tables import is_tab_separated, read_table
from corral.records.workbooks import read_workbook

__all__ = [
    "Contents",
    "Format",
    "Record",
    "RecordError",
    "UnknownColumn",
    "column_names",
    "read_contents",
    "read_records",
]

Format = Literal["text", "json", "yaml", "csv", "workbook"]

_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".yaml", ".yml"), "yaml"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
}


def read_contents(
    name: str,
    content: bytes,
    format: Format | None = None,
    encoding: str | None = None,
    columns: Sequence[str] | None = None,
    sheet: str | None = None,
) -> Contents:
    """Read the file called `name`. A file of an unknown kind is one text.

    With `columns`, the file must have those and may have any others, and only the records' `fields`
    are read. A name that it lacks raises `UnknownColumn`, whose message leaves out the file's name.
    """
    format = format or _SUFFIXES.get(Path(name).suffix.lower())
    # Under these endings, programs also save tables.
    if not format and Path(name).suffix.lower() not in ("", ".txt", ".dat"):
        format = "text"
    if sheet is not None and format != "workbook":
        raise RecordError(f"{name} is not a workbook, so it has no use for --sheet.")
    try:
        if format == "workbook":
            contents = read_workbook(content, columns, sheet)
        else:
            contents = _read_characters(content, format, encoding, columns)
    except UnknownColumn:
        raise
    except RecordError as error:
        raise RecordError(f"{name}, {error}") from error
    except RecursionError as error:
        raise RecordError(f"{name} is nested too deeply to be a file of records.") from error
    if not contents.records:
        raise RecordError(f"{name} holds no records.")
    if all(record.is_blank for record in contents.records):
        raise RecordError(f"{name} has rows, but the columns for the model are empty in all.")
    if columns:
        found = column_names(contents.records)
        if missing := missing_columns(columns, found):
            raise UnknownColumn(missing[0], found)
    return contents


def read_records(
    name: str,
    content: bytes,
    format: Format | None = None,
    encoding: str | None = None,
    columns: Sequence[str] | None = None,
    sheet: str | None = None,
) -> list[Record]:
    """Return a file's records. Blank rows are left out, and the first record names them."""
    everything = read_contents(name, content, format, encoding, columns, sheet).records
    first, *others = (record for record in everything if not record.is_blank)
    blanks = [record for record in everything if record.is_blank]
    uncounted = [each for record in blanks for each in record.uncounted]
    if blanks:
        more = f" and {len(blanks) - 1} more" if len(blanks) > 1 else ""
        uncounted.append(f"line {blanks[0].line}{more} (nothing to count)")
    return [replace(first, uncounted=(*first.uncounted, *uncounted)), *others]


def _read_characters(
    content: bytes, format: Format | None, encoding: str | None, columns: Sequence[str] | None
) -> Contents:
    text = decode(content, encoding)
    # Excel saves a table as "Unicode Text" in this way, under the ending .txt.
    if not format and content.startswith(codecs.BOM_UTF16_LE) and is_tab_separated(text):
        format = "csv"
    match format:
        case "json":
            return Contents(read_json(text, columns))
        case "yaml":
            return Contents(read_yaml(text, columns))
        case "csv":
            return read_table(text, columns)
        case "text":
            return Contents([make_record(text, line=1)])
    return _read_unknown(text, columns)


def _read_unknown(text: str, columns: Sequence[str] | None) -> Contents:
    """Read a file whose ending says nothing. It is one text, unless it reads as a table."""
    whole = Contents([make_record(text, line=1)])
    try:
        table = read_table(text, columns)
    except RecordError:
        return whole
    if not table.records or len(table.records[0].fields) < 2 or table.delimiter == "|":
        return whole
    if columns and missing_columns(columns, ["text"]):
        return table
    raise RecordError.at(
        table.records[0].line,
        "this could be the first row of a table, or a part of one text. "
        "Pass --format csv or --format text, or give a table the ending .csv.",
    )


def column_names(records: Sequence[Record]) -> list[str]:
    """Return the names of all the records' fields, in the order in which they first appear."""
    return list(dict.fromkeys(name for record in records for name in record.fields))
