"""Makes records from the rows of a table, whatever file it came from."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from corral.errors import quote
from corral.records.columns import FreeNames, matching_columns
from corral.records.header import is_number
from corral.records.record import Record, RecordError, make_record, standard_name
from corral.records.units import is_units_row

Row = tuple[int, list[str]]
"""The number of its first line, and its cells."""

_TOTAL = re.compile(r"((grand |sub-?)?totals?|totale|sum|summe|gesamt|totaal|合計|合计):?", re.I)


def records_in_rows(
    table: Sequence[Row], columns: Sequence[str] | None, delimiter: str = ""
) -> list[Record]:
    """Return a record for each row below the first, which is the header."""
    (header_line, header), *rows = table
    used = _used_columns(header, header_line, columns)
    width = max((index for index, name in enumerate(header) if name), default=0) + 1
    # In a list of words, one may well be the same as the header.
    header_may_repeat = columns is None or width > 1
    rows = [
        (line, cells)
        for line, cells in rows
        if any(cells) and not (cells == header and header_may_repeat)
    ]
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise RecordError.at(line, _misfit(len(cells), width, delimiter))
    kept = _kept_columns(header[:width], rows)

    records = []
    for line, cells in rows:
        fields = {name: cells[index] for index, name in kept.items()}
        if used and not any(cells[index] for index in used):
            records.append(Record(line, fields=fields, is_blank=True))
        elif columns is None:
            named = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            records.append(replace(make_record(named, line), fields=fields))
        else:
            records.append(Record(line, fields=fields))
    if used and len(rows) > 1:
        _check_first_and_last(rows, records)
    if header_line > 1 and records:
        above = f"the lines above line {header_line}"
        records[0] = replace(records[0], uncounted=(*records[0].uncounted, above))
    return records


def _used_columns(header: list[str], line: int, columns: Sequence[str] | None) -> list[int]:
    """Return the indexes of the columns that go to a model."""
    if columns is None:
        names = {name for name in header if standard_name(name)}
    else:
        names = {name for column in columns for name in matching_columns(column, header)}
    for name, count in Counter(header).items():
        if count > 1 and name in names:
            raise RecordError.at(line, f"two columns are called {quote(name)}. Rename one.")
    return [index for index, name in enumerate(header) if name in names]


def _misfit(cells: int, width: int, delimiter: str) -> str:
    if not delimiter:
        return "a cell stands to the right of the header's last. Name its column, or empty it."
    return (
        f"the row has {cells} cells and the header has {width}. "
        f"A cell that holds {quote(delimiter)} or a line break needs double quotes."
    )


def _kept_columns(header: list[str], rows: list[Row]) -> dict[int, str]:
    """Return a name of its own for each column that has a name or a value, by its index."""
    filled = {index for _, cells in rows for index, cell in enumerate(cells) if cell}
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


def _check_first_and_last(rows: list[Row], records: list[Record]) -> None:
    """Refuse a row that would go to a model, although it may only be about the other rows."""
    if not records[0].is_blank and is_units_row(rows[0][1], [cells for _, cells in rows[1:]]):
        raise RecordError.at(
            records[0].line,
            "this looks like a row of units. Delete it, or if it is a record, move it down.",
        )
    if not records[-1].is_blank and _is_totals(rows[-1][1]):
        raise RecordError.at(
            records[-1].line,
            "this looks like a row of totals. Delete it, or if it is a record, move it up.",
        )


def _is_totals(cells: list[str]) -> bool:
    label, *others = filter(None, cells)
    is_label = bool(_TOTAL.fullmatch(label)) and not label.islower()
    return is_label and bool(others) and all(map(is_number, others))
