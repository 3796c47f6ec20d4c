"""Reads records from CSV and TSV, as spreadsheets and people write them."""

import csv
import io
import sys
from collections.abc import Iterator, Sequence
from typing import Literal

from corral.records.header import TITLE_LINES, Line, find_header
from corral.records.record import Contents, RecordError
from corral.records.rows import Row, records_in_rows

_DELIMITERS = ",;\t|"


def read_table(text: str, columns: Sequence[str] | None = None) -> Contents:
    """Read a record from each row, after finding the header and the delimiter."""
    csv.field_size_limit(sys.maxsize)
    lines = io.StringIO(text).readlines()
    header = find_header([list(_first_lines(lines, each)) for each in _DELIMITERS], columns)
    if header.delimiter == "\t":
        rows = _tab_separated_rows(lines, header)
    else:
        rows = list(_rows(lines, header, csv.QUOTE_MINIMAL))
    records = records_in_rows(rows, columns, header.delimiter)
    _check_joined_lines(lines, rows, header)
    return Contents(records, header.delimiter, is_table=True)


def is_tab_separated(text: str) -> bool:
    """Return whether each row of a text has the same number of tabs, and several have text."""
    csv.field_size_limit(sys.maxsize)
    rows = [cells for cells in csv.reader(io.StringIO(text), delimiter="\t") if any(cells)]
    full_rows = [cells for cells in rows if len(cells) - cells.count("") > 1]
    return len(full_rows) > 1 and len({len(cells) for cells in rows}) == 1


def _first_lines(lines: list[str], delimiter: str) -> Iterator[Line]:
    for index, line in enumerate(lines[:TITLE_LINES]):
        # A quoted name may go on in the next lines.
        rest = lines[index : index + TITLE_LINES]
        cells = next(csv.reader(rest, delimiter=delimiter, skipinitialspace=True))
        is_spaced = line.count(f"{delimiter} ") == line.rstrip(f"{delimiter}\n").count(delimiter)
        yield Line(index, [cell.strip() for cell in cells], delimiter, is_spaced)


def _tab_separated_rows(lines: list[str], header: Line) -> list[Row]:
    """Read TSV with a spreadsheet's quotes, or else plain TSV, in which a quote is text."""
    try:
        return list(_rows(lines, header, csv.QUOTE_MINIMAL))
    except RecordError:
        return list(_rows(lines, header, csv.QUOTE_NONE))


def _check_joined_lines(lines: list[str], rows: list[Row], header: Line) -> None:
    """Refuse a row of several lines if a stray quote is likelier than a cell with line breaks."""
    ends = [line for line, _ in rows[1:]] + [len(lines) + 1]
    for (line, cells), end in zip(rows, ends, strict=True):
        written = [each for each in lines[line - 1 : end - 1] if each.strip()]
        if len(written) < 2:
            continue
        first, last = (each.split(header.delimiter) for each in (written[0], written[-1]))
        # Text often holds a comma, and seldom a tab. So CSV must also number both lines.
        are_numbered = first[0].isdecimal() and last[0].isdecimal()
        if len(first) == len(last) == len(cells) > 1 and (header.delimiter == "\t" or are_numbered):
            raise RecordError.at(
                line,
                f"a quote joins this line and those up to line {end - 1} into one row, although "
                "each looks like a row. Remove the quote, or save the file as a workbook.",
            )


def _rows(lines: list[str], header: Line, quoting: Literal[0, 3]) -> Iterator[Row]:
    reader = csv.reader(
        lines[header.index :],
        delimiter=header.delimiter,
        quoting=quoting,
        skipinitialspace=True,
        strict=True,
    )
    line = header.index + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = header.index + reader.line_num + 1
    except csv.Error as error:
        raise RecordError.at(
            line,
            f'a quoted cell does not end where it should ({error}). Inside one, write " as "".',
        ) from error
