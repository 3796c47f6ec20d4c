"""Lines up the cells of a PDF's rows, so that a value stays in its column beside an empty cell.

A PDF does not say where its tables are. The rows that have the most cells show the columns.
"""

from collections.abc import Iterator

from corral.gateway.documents.pieces import Piece, Pieces, is_right_to_left, joined

CELL_SEPARATOR = " | "

Row = Pieces
"""Cells from left to right. A row of one is ordinary text."""


def row_texts(rows: list[Row]) -> Iterator[str]:
    for table in _tables(rows):
        columns = _columns(table)
        goes_left = is_right_to_left([cell for row in table for cell in row])
        for row in table:
            texts = _in_columns(row, columns) or [cell.text for cell in row]
            if goes_left:
                texts.reverse()
            while not texts[-1] and len(texts) > 1:
                texts.pop()
            yield CELL_SEPARATOR.join(texts)


def _tables(rows: list[Row]) -> Iterator[list[Row]]:
    """Group the rows that follow each other closely, with the short lines between them."""
    table: list[Row] = []
    last_cells: Row = []
    for row in rows:
        if table and not _goes_on(table[-1], last_cells, row):
            yield table
            table, last_cells = [], []
        table.append(row)
        if len(row) > 1:
            last_cells = row
    if table:
        yield table


def _goes_on(above: Row, last_cells: Row, row: Row) -> bool:
    gap = min(cell.top for cell in row) - max(cell.bottom for cell in above)
    line_height = min(cell.height for cell in (*above, *row))
    if not last_cells or gap > 2 * line_height:
        return False
    return len(row) > 1 or sum(not row[0].is_beside(cell) for cell in last_cells) < 2


def _columns(table: list[Row]) -> Pieces:
    most = max(map(len, table))
    full_rows = [row for row in table if len(row) == most]
    return [joined(list(cells)) for cells in zip(*full_rows, strict=True)]


def _in_columns(row: Row, columns: Pieces) -> list[str] | None:
    """Return a text for each column, or None if no cell is empty or it is unclear which are."""
    if not 1 < len(row) < len(columns):
        return None
    texts, last = [""] * len(columns), -1
    for cell in row:
        place = _place_of(cell, columns)
        if place is None or place <= last:
            return None
        texts[place], last = cell.text, place
    return texts


def _place_of(cell: Piece, columns: Pieces) -> int | None:
    behind_its_rule = [at for at, column in enumerate(columns) if column.rule == cell.rule]
    if cell.rule is not None and len(behind_its_rule) == 1:
        return behind_its_rule[0]
    return next((at for at, column in enumerate(columns) if not cell.is_beside(column)), None)
