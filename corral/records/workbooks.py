"""Reads records from a sheet of an Excel or OpenDocument workbook."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    PasswordError,
    SheetVisibleEnum,
)

from corral.errors import first_line, quote
from corral.records.columns import list_columns, matching_columns
from corral.records.decoding import with_unix_line_ends
from corral.records.header import TITLE_LINES, Line, NoHeader, find_header
from corral.records.record import Contents, RecordError, UnknownColumn
from corral.records.rows import Row, records_in_rows

_MAX_CELLS = 20_000_000


def read_workbook(content: bytes, columns: Sequence[str] | None, sheet: str | None) -> Contents:
    """Read the named sheet, or else the only one that has the columns."""
    sheets = _read_sheets(content, sheet)
    tables: dict[str, list[Row]] = {}
    failures = []
    for name, rows in sheets.items():
        first_lines = [Line(line - 1, cells) for line, cells in rows[:TITLE_LINES]]
        try:
            tables[name] = rows[find_header([first_lines], columns).index :]
        except (NoHeader, UnknownColumn) as error:
            failures.append(error)
    if len(tables) > 1:
        raise RecordError(
            f"the sheets {list_columns(tables)} each hold records. "
            "Choose one with --sheet, or save it as a file of its own."
        )
    if not tables:
        raise failures[0] if failures else RecordError("its sheets are empty.")
    name, rows = tables.popitem()
    try:
        records = records_in_rows(rows, columns)
    except RecordError as error:
        raise RecordError(f"sheet {quote(name)}, {error}") from error
    if records:
        others = tuple(f"the sheet {quote(each)}" for each in sheets if each != name)
        records[0] = replace(records[0], uncounted=records[0].uncounted + others)
    return Contents(records, is_table=True)


def _read_sheets(content: bytes, wanted: str | None) -> dict[str, list[Row]]:
    """Return the rows of the wanted sheet, or else of each that is visible and has any."""
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as book:
            sheets = [_sheet(book, name) for name in _sheet_names(book, wanted)]
            return {sheet.name: _rows(sheet) for sheet in sheets if sheet.end}
    except PasswordError as error:
        raise RecordError("it is locked with a password. Save a copy without one.") from error
    except (CalamineError, OSError) as error:
        raise RecordError(f"it cannot be read as a workbook: {first_line(error)}") from error


def _sheet(book: CalamineWorkbook, name: str) -> CalamineSheet:
    try:
        return book.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:
        return book.get_sheet_by_name(name, load_merged_cells=False)


def _sheet_names(book: CalamineWorkbook, wanted: str | None) -> list[str]:
    if wanted is None:
        sheets = book.sheets_metadata
        return [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    names = matching_columns(wanted, book.sheet_names)
    if not names:
        known = list_columns(book.sheet_names)
        raise RecordError(f"no sheet is called {quote(wanted)}. It has: {known}.")
    return names


def _rows(sheet: CalamineSheet) -> list[Row]:
    last_row, last_column = sheet.end or (0, 0)
    if (last_row + 1) * (last_column + 1) > _MAX_CELLS:
        raise RecordError(
            f"the sheet {quote(sheet.name)} reaches to row {last_row + 1} and column "
            f"{last_column + 1}; the limit is {_MAX_CELLS:,} cells. Delete what lies outside "
            "its table, or save it as CSV."
        )
    rows: Any = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    with contextlib.suppress(MergedCellsNotSupported):
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            for row in rows[top + 1 : bottom + 1] if left <= last_column else ():
                row[left] = rows[top][left]  # A cell that spans rows belongs to each of them.
    return [(line, list(map(_cell_text, row))) for line, row in enumerate(rows, 1)]


def _cell_text(value: object) -> str:
    """Return a cell's value as a spreadsheet's formula bar shows it, with dates in ISO's form."""
    match value:
        case str():
            return with_unix_line_ends(value).strip()
        case bool():
            return str(value).upper()
        case float() if value.is_integer() and abs(value) < 2**53:
            return str(int(value))
        case float():
            return format(value, ".15g")  # A spreadsheet shows no more digits.
        case datetime():
            return value.isoformat(" ")
        case timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            sign = "-" if value < timedelta() else ""
            return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        case CellError():
            return value.value
    return str(value)
