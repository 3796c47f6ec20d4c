"""Reads records from CSV and TSV, as spreadsheets and people write them."""

import csv
import io
import sys
from collections.abc import Iterator
from itertools import zip_longest
from typing import Literal

from corral.errors import quote
from corral.records.record import EXPECTED, Record, RecordError, make_record, standard_name

_DELIMITERS = ",;\t|"
_TITLE_LINES = 30
_LEADING = ("messages", "question", "input", "text")


def read_table(text: str) -> list[Record]:
    """Read a record from each row, after finding the header and the delimiter."""
    csv.field_size_limit(sys.maxsize)
    lines = io.StringIO(text).readlines()
    first, delimiter = _find_header(lines)
    try:
        (_, header), *rows = _rows(lines, first, delimiter, csv.QUOTE_MINIMAL)
    except RecordError:
        if delimiter != "\t":
            raise
        # Plain TSV has no quoting, and a quote is part of the text.
        (_, header), *rows = _rows(lines, first, delimiter, csv.QUOTE_NONE)
    named = [name for name in header if name]
    if repeated := [name for name in named if named.count(name) > 1 and standard_name(name)]:
        raise RecordError.at(first + 1, f"two columns are called {quote(repeated[0])}. Rename one.")
    last_named = max(index for index, name in enumerate(header) if name)

    records = []
    for line, cells in rows:
        if not any(cells) or cells == header:
            continue
        if len(cells) <= last_named or any(cells[last_named + 1 :]):
            raise RecordError.at(
                line,
                f"the row has {len(cells)} cells and the header has {last_named + 1}. "
                f"A cell that holds {quote(delimiter)} or a line break needs double quotes.",
            )
        fields = {name: cell for name, cell in zip_longest(header, cells, fillvalue="") if name}
        records.append(make_record(fields, line))
    return records


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Return the header's line index, and the delimiter that finds most known columns in it.

    The header is the first line that names a column to count. A plural such as "Questions" is more
    often a title, so it counts only if nothing else does.
    """
    candidates = []
    for index, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().casefold() for cell in cells if standard_name(cell)]
            if leading := [name for name in names if standard_name(name) in _LEADING]:
                candidates.append((leading == ["questions"], index, -len(names), delimiter))
    if not candidates:
        raise RecordError.at(1, f"no header row names the columns. They can be {EXPECTED}.")
    _, index, _, delimiter = min(candidates, key=lambda candidate: candidate[:3])
    return index, delimiter


def _rows(
    lines: list[str], first: int, delimiter: str, quoting: Literal[0, 3]
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        lines[first:], delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    line = first + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = first + reader.line_num + 1
    except csv.Error as error:
        raise RecordError.at(
            line,
            f'a quoted cell does not end where it should ({error}). Inside one, write " as "".',
        ) from error
