"""Reads records from a sheet of an Excel or OpenDocument workbook."""

import contextlib
import io
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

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
from corral.records.workbook_xml import Cell, Markup, Span, read_markup

_MAX_CELLS = 20_000_000
_DAMAGE = (
    *(CalamineError, OSError, EOFError, BadZipFile, NotImplementedError, zlib.error),
    *(ParseError, LookupError, ValueError),
)


@dataclass(frozen=True)
class Sheet:
    """A sheet's cells as text."""

    name: str
    _rows: list[Row]
    _unsaved_formulas: list[Cell]

    def first_lines(self) -> list[Line]:
        """Return the lines among which to look for a header."""
        return [Line(line - 1, cells) for line, cells in self._rows[:TITLE_LINES]]

    def rows(self, start: int = 0) -> list[Row]:
        """Return the rows from this index on. Refuse them if a formula's value is unknown."""
        self.check_formulas(range(start, sys.maxsize))
        return self._rows[start:]

    def check_formulas(self, indexes: range) -> None:
        """Refuse a formula without a saved value in the rows that have these indexes."""
        for cell in self._unsaved_formulas:
            if cell.row in indexes:
                raise RecordError(
                    f"sheet {quote(self.name)}, cell {cell.name}: its formula has no saved value, "
                    "because the program that wrote the file does not compute formulas. "
                    "Recalculate and save it in a spreadsheet program, or write values instead."
                )


def read_workbook(content: bytes, columns: Sequence[str] | None, sheet: str | None) -> Contents:
    """Read the named sheet, or else the only one that has the columns."""
    sheets = read_sheets(content, sheet, fills_spans=True)
    tables: dict[str, tuple[Sheet, int]] = {}
    failures = []
    for each in sheets:
        try:
            tables[each.name] = each, find_header([each.first_lines()], columns).index
        except (NoHeader, UnknownColumn) as error:
            failures.append(error)
    if len(tables) > 1:
        raise RecordError(
            f"the sheets {list_columns(tables)} each hold records. "
            "Choose one with --sheet, or save it as a file of its own."
        )
    if not tables:
        for each in sheets:
            # A formula in the first row with text, or above it, may be a column's name.
            written = (line.index for line in each.first_lines() if line.names)
            each.check_formulas(range(next(written, TITLE_LINES) + 1))
        raise failures[0] if failures else RecordError("its sheets are empty.")
    name, (chosen, header_index) = tables.popitem()
    rows = chosen.rows(header_index)
    try:
        records = records_in_rows(rows, columns)
    except RecordError as error:
        raise RecordError(f"sheet {quote(name)}, {error}") from error
    if records:
        others = tuple(f"the sheet {quote(each.name)}" for each in sheets if each.name != name)
        records[0] = replace(records[0], uncounted=records[0].uncounted + others)
    return Contents(records, is_table=True)


def read_sheets(content: bytes, wanted: str | None = None, *, fills_spans: bool) -> list[Sheet]:
    """Return the wanted sheet, or else each that is visible and not empty.

    With `fills_spans`, a cell that is merged over rows stands in each of them.
    """
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as book:
            loaded = {name: _load(book, name) for name in _sheet_names(book, wanted)}
        markups = read_markup(content, loaded)
    except PasswordError as error:
        raise RecordError("it is locked with a password. Save a copy without one.") from error
    except _DAMAGE as error:
        raise RecordError(f"it cannot be read as a workbook: {first_line(error)}") from error
    sheets = []
    for name, sheet in loaded.items():
        markup = markups.get(name, Markup())
        if sheet.end or markup.unsaved_formulas:
            spans = _spans(sheet, markup) if fills_spans else []
            sheets.append(Sheet(name, _rows(sheet, spans), markup.unsaved_formulas))
    return sheets


def hidden_sheets(content: bytes) -> list[str]:
    """Return the names of the sheets that `read_sheets` has left out for being hidden."""
    with CalamineWorkbook.from_filelike(io.BytesIO(content)) as book:
        visible = set(_sheet_names(book, None))
        return [name for name in book.sheet_names if name not in visible]


def _load(book: CalamineWorkbook, name: str) -> CalamineSheet:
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


def _spans(sheet: CalamineSheet, markup: Markup) -> list[Span]:
    spans = list(markup.spans)
    with contextlib.suppress(MergedCellsNotSupported):
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            spans.append(Span(range(top, bottom + 1), range(left, left + 1)))
    return spans


def _rows(sheet: CalamineSheet, spans: list[Span]) -> list[Row]:
    last_row, last_column = sheet.end or (0, 0)
    if (last_row + 1) * (last_column + 1) > _MAX_CELLS:
        raise RecordError(
            f"the sheet {quote(sheet.name)} reaches to row {last_row + 1} and column "
            f"{last_column + 1}; the limit is {_MAX_CELLS:,} cells. Delete what lies outside "
            "its table, or save it as CSV."
        )
    rows: Any = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    _fill_spans(rows, spans, sheet.name)
    return [(line, list(map(_cell_text, row))) for line, row in enumerate(rows, 1)]


def _fill_spans(rows: list[list[object]], spans: list[Span], name: str) -> None:
    """Copy each cell that spans rows into all of them."""
    width = len(rows[0]) if rows else 0
    unfilled = len(rows) * width
    for span in spans:
        columns = slice(span.columns.start, span.columns.stop)
        if columns.start >= width:
            continue
        for row in rows[span.rows.start + 1 : span.rows.stop]:
            values = rows[span.rows.start][columns]
            row[columns] = values
            unfilled -= len(values)
        # Only overlapping spans fill more than all cells, and they would take quadratic time.
        if unfilled < 0:
            raise RecordError(f"the sheet {quote(name)} has merged cells that overlap.")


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
