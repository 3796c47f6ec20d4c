"""Reads records from CSV and TSV, as spreadsheets and people write them."""

import csv
import io
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from corral.errors import quote
from corral.records.columns import FreeNames, matching_columns, missing_columns
from corral.records.record import (
    EXPECTED,
    Record,
    RecordError,
    UnknownColumn,
    make_record,
    standard_name,
)

_DELIMITERS = ",;\t|"
_TITLE_LINES = 30
_LEADING = ("messages", "question", "input", "text")


def read_table(text: str, columns: Sequence[str] | None = None) -> list[Record]:
    """Read a record from each row, after finding the header and the delimiter."""
    csv.field_size_limit(sys.maxsize)
    lines = io.StringIO(text).readlines()
    first, delimiter = _find_header(lines) if columns is None else _find_header_with(columns, lines)
    try:
        (_, header), *rows = _rows(lines, first, delimiter, csv.QUOTE_MINIMAL)
    except RecordError:
        if delimiter != "\t":
            raise
        # Plain TSV has no quoting, and a quote is part of the text.
        (_, header), *rows = _rows(lines, first, delimiter, csv.QUOTE_NONE)
    used = (
        [name for name in header if standard_name(name)]
        if columns is None
        else [name for column in columns for name in matching_columns(column, header)]
    )
    counts = Counter(header)
    if repeated := [name for name in used if counts[name] > 1]:
        raise RecordError.at(first + 1, f"two columns are called {quote(repeated[0])}. Rename one.")
    last_named = max((index for index, name in enumerate(header) if name), default=0)
    kept = _kept_columns(header[: last_named + 1], [cells for _, cells in rows])
    # In a list of words, one may well be the same as the header.
    header_may_repeat = columns is None or last_named > 0

    records = []
    for line, cells in rows:
        if not any(cells) or (cells == header and header_may_repeat):
            continue
        if len(cells) <= last_named or any(cells[last_named + 1 :]):
            raise RecordError.at(
                line,
                f"the row has {len(cells)} cells and the header has {last_named + 1}. "
                f"A cell that holds {quote(delimiter)} or a line break needs double quotes.",
            )
        fields = {name: cells[index] for index, name in kept.items()}
        if columns is None:
            named = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            records.append(replace(make_record(named, line), fields=fields))
        else:
            records.append(Record(line, fields=fields))
    return records


def _kept_columns(header: list[str], rows: list[list[str]]) -> dict[int, str]:
    """Return a name of its own for each column that has a name or a value, by its index."""
    filled = {index for cells in rows for index, cell in enumerate(cells) if cell}
    free_names = FreeNames(header)
    seen: set[str] = set()
    kept: dict[int, str] = {}
    for index, name in enumerate(header):
        if name and name not in seen:
            seen.add(name)
            kept[index] = name
        elif name or index in filled:
            kept[index] = free_names.take(name or f"column_{index + 1}")
    return kept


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


def _find_header_with(columns: Sequence[str], lines: list[str]) -> tuple[int, str]:
    """Return the index of the first line that names all of `columns`, and its delimiter.

    If none does, the error lists the names in the line that looks most like a header.
    """
    candidates = []
    for index in range(min(len(lines), _TITLE_LINES)):
        for delimiter in _DELIMITERS:
            # A quoted name may go on in the next lines.
            rest = lines[index : index + _TITLE_LINES]
            cells = next(csv.reader(rest, delimiter=delimiter, skipinitialspace=True))
            if names := [cell.strip() for cell in cells if cell.strip()]:
                missing = missing_columns(columns, names)
                may_be_title = len(names) == 1 and len(missing) == len(columns)
                rank = len(missing), may_be_title, index, -len(names)
                candidates.append((rank, index, delimiter, names, missing))
    if not candidates:
        raise RecordError.at(1, "there is no header row, and no record.")
    _, index, delimiter, names, missing = min(candidates, key=lambda candidate: candidate[0])
    if missing:
        raise UnknownColumn(missing[0], names)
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
