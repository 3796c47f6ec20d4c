"""Finds a table's header among its first lines, below any titles."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from corral.records.columns import missing_columns
from corral.records.record import EXPECTED, RecordError, UnknownColumn, standard_name

TITLE_LINES = 30
"""How far down a header may stand."""

_LEADING = ("messages", "question", "input", "text")
_NUMBER = re.compile(r"[-+−(]?[$€£¥]?\s?\.?\d[\d.,'\s]*+(?:[eE][-+]?\d+)?[%$€£¥)]?")


class NoHeader(RecordError):
    """No line names columns that can be counted."""


@dataclass(frozen=True)
class Line:
    """One of a table's first lines, as one delimiter splits it."""

    index: int
    cells: list[str]
    delimiter: str = ""
    is_spaced: bool = False
    """A space follows each delimiter, as it does a comma in prose."""

    @property
    def names(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def start(self) -> int:
        """The empty cells before its first one with text."""
        return next((index for index, cell in enumerate(self.cells) if cell), 0)

    @property
    def width(self) -> int:
        """The cells up to its last one with text."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell), default=0)


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def find_header(splittings: Sequence[Sequence[Line]], columns: Sequence[str] | None) -> Line:
    """Return the header, given the first lines as each possible delimiter splits them.

    It names all of `columns`, or without those, a column that can be counted.
    """
    candidates = list(_candidates(splittings, columns))
    if columns is None:
        return _with_standard_names(candidates)
    return _with_columns(candidates, columns)


def _candidates(
    splittings: Sequence[Sequence[Line]], columns: Sequence[str] | None
) -> Iterator[tuple[Line, Line | None]]:
    """Yield each line with text, and a line above it that is more likely a row than a title."""
    for lines in splittings:
        others = [each for each in splittings if each is not lines]
        for line in lines:
            if line.names:
                row_above = _row_above(line, lines[: line.index], columns)
                yield line, row_above or _row_of_another_table(line, others)


def _row_above(header: Line, above: Sequence[Line], columns: Sequence[str] | None) -> Line | None:
    written = [line for line in above if line.names and not _is_remark(line)]
    if not written:
        return None
    is_set_off = not above[-1].names or above[-1] is not written[-1]
    if len(header.names) == 1:
        # In one column, only an empty line tells a title from a row.
        return None if is_set_off and len(written) == 1 else written[0]
    doubtful = [line for line in written if not _is_title(line, header, is_set_off)]
    # No row of data would consist of just the names that are looked for.
    if len(doubtful) == 1 and all(_is_wanted(name, columns) for name in header.names):
        return None
    return next(iter(doubtful), None)


def _is_title(line: Line, header: Line, is_set_off: bool) -> bool:
    """Return whether a line above a table is no row. `is_set_off` is for an empty line between."""
    if len(line.names) == 1:
        return is_set_off or line.start <= header.start
    if any(map(is_number, header.names)):
        return False
    # Names for groups of columns have gaps between them.
    if "" in line.cells[line.start : line.width]:
        return True
    is_prose = line.is_spaced and not header.is_spaced
    has_figure = any(name[0].isdigit() for name in line.names)
    return is_set_off and (is_prose or has_figure or line.width < header.width)


def _row_of_another_table(header: Line, splittings: Sequence[Sequence[Line]]) -> Line | None:
    """Return a line above that another delimiter splits into as many cells as this line."""
    for lines in splittings:
        count = len(lines[header.index].names)
        for line in lines[: header.index] if count > 1 else ():
            if len(line.names) == count and not line.is_spaced:
                return line
    return None


def _is_remark(line: Line) -> bool:
    """Return whether a line is a comment, a label with its value, or Excel's `sep=`."""
    first, *others = line.names
    if first.startswith(("# ", "sep=")):
        return line.is_spaced or not others
    return first.endswith(":") and len(others) == 1 and not others[0].endswith(":")


def _is_wanted(name: str, columns: Sequence[str] | None) -> bool:
    if columns is None:
        return standard_name(name) is not None
    return not missing_columns([name], columns)


def _with_standard_names(candidates: list[tuple[Line, Line | None]]) -> Line:
    """Return the first line that names a column to count, split so that it names the most.

    A plural such as "Questions" is more often a title, so it counts only if nothing else does.
    """
    ranked = []
    for line, row_above in candidates:
        known = [name.casefold() for name in line.names if standard_name(name)]
        leading = [name for name in known if standard_name(name) in _LEADING]
        if leading:
            rank = bool(row_above), leading == ["questions"], line.index, -len(known)
            ranked.append((rank, line, row_above))
    problem = f"no header row names the columns. They can be {EXPECTED}."
    if not ranked:
        raise NoHeader.at(1, problem)
    _, line, row_above = min(ranked, key=lambda each: each[0])
    if row_above:
        raise NoHeader.at(row_above.index + 1, f"{problem} {_lower_header_advice(line)}")
    return line


def _with_columns(candidates: list[tuple[Line, Line | None]], columns: Sequence[str]) -> Line:
    """Return the first line that names all of `columns`.

    If none does, the error lists the names in the line that looks most like a header.
    """

    def rank(line: Line) -> tuple[int, bool, int, int]:
        missing = len(missing_columns(columns, line.names))
        may_be_title = len(line.names) == 1 and missing == len(columns)
        return missing, may_be_title, line.index, -len(line.names)

    if not candidates:
        raise NoHeader.at(1, "there is no header row, and no record.")
    header = min((line for line, row_above in candidates if not row_above), key=rank)
    missing = missing_columns(columns, header.names)
    if not missing:
        return header
    lower = min((line for line, _ in candidates), key=rank)
    advice = "" if missing_columns(columns, lower.names) else _lower_header_advice(lower)
    raise UnknownColumn(missing[0], header.names, advice)


def _lower_header_advice(line: Line) -> str:
    return f"If the header is on line {line.index + 1}, delete the lines above it."
