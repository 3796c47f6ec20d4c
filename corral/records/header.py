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
    def width(self) -> int:
        """The cells up to its last one with text."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell), default=0)


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def find_header(splittings: Sequence[Sequence[Line]], columns: Sequence[str] | None) -> Line:
    """Return the header, given the first lines as each possible delimiter splits them.

    It names all of `columns`, or without those, a column that can be counted.
    """
    candidates = list(_candidates(splittings))
    if columns is None:
        return _with_standard_names(candidates)
    return _with_columns(candidates, columns)


def _candidates(splittings: Sequence[Sequence[Line]]) -> Iterator[tuple[Line, Line | None]]:
    """Yield each line with text, and the first line above it that could not be its title."""
    for lines in splittings:
        for line in lines:
            if line.names:
                yield line, _first_row_above(line, lines[: line.index])


def _first_row_above(header: Line, above: Sequence[Line]) -> Line | None:
    written = [line for line in above if line.names and not _is_remark(line)]
    if not written:
        return None
    names = header.names
    if len(names) == 1:
        # In one column, only an empty line tells a title from a row.
        return written[0] if above[-1] is written[-1] else None
    width, could_be_row = header.width, any(map(is_number, names))
    for line in written:
        is_prose = line.is_spaced and not header.is_spaced
        # Names for groups of columns leave gaps. A header may lack only its first name.
        has_gaps = line.width < width or "" in line.cells[1:width]
        is_title = (has_gaps or is_prose) and not could_be_row
        if len(line.names) > 1 and not is_title:
            return line
    return None


def _is_remark(line: Line) -> bool:
    """Return whether a line is a comment, a label with its value, or Excel's `sep=`."""
    first, *others = line.names
    if first.startswith(("# ", "sep=")) and (line.is_spaced or not others):
        return True
    return first.endswith(":") and not any(name.endswith(":") for name in others)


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
