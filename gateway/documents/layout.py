"""Puts the words of a PDF's page into reading order.

Most programs draw a column or a table's cell at a time, so the order of drawing is trusted within
a block. Blocks go from top to bottom, and geometry decides only where the drawing jumps about.
"""

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from corral.gateway.documents.pieces import Piece, Pieces, is_right_to_left, joined, pieces_of
from corral.gateway.documents.tables import CELL_SEPARATOR, Row, row_texts

_MOST_LINES_IN_A_CELL = 8
_FEWEST_LINES_IN_A_COLUMN = 3


def page_text(words: Iterable[Piece], rules: Pieces) -> str:
    """Return the text of words that are given in the order in which they were drawn."""
    return _text_of(pieces_of(words, rules))


def _text_of(pieces: Pieces) -> str:
    return "\n".join(row_texts(list(_with_columns_apart(_blocks(_lines(pieces))))))


def _lines(pieces: Pieces) -> list[Pieces]:
    """Group the pieces that stand side by side, from top to bottom."""
    lines: list[Pieces] = []
    for piece in sorted(pieces, key=lambda piece: piece.middle):
        if lines and lines[-1][0].is_level_with(piece):
            lines[-1].append(piece)
        else:
            lines.append([piece])
    return lines


def _blocks(lines: list[Pieces]) -> list[Pieces]:
    """Join the lines between which the drawing goes to and fro, as it does for columns."""
    by_number = {piece.number: piece for line in lines for piece in line}
    blocks: list[Pieces] = []
    spans: list[range] = []
    for line in lines:
        first = min(line, key=lambda piece: piece.number)
        span = range(first.number, max(piece.number for piece in line) + 1)
        start = _first_overlap(spans, span)
        if _is_right_below(first, by_number.get(first.number - 1)):
            # It goes on with a column, while another has lines in between, or has ended.
            above = _first_overlap(spans, range(first.number - 1, first.number))
            if above < len(spans) - 1 or (blocks and _continues_column(blocks[-1], line)):
                start = min(start, above)
        merged = [*spans[start:], span]
        spans[start:] = [
            range(min(each.start for each in merged), max(each.stop for each in merged))
        ]
        blocks[start:] = [[*itertools.chain(*blocks[start:]), *line]]
    return [sorted(block, key=lambda piece: piece.number) for block in blocks]


def _first_overlap(spans: list[range], span: range) -> int:
    overlapping = (
        at for at, each in enumerate(spans) if each.start < span.stop and span.start < each.stop
    )
    return next(overlapping, len(spans))


def _is_right_below(piece: Piece, other: Piece | None) -> bool:
    return other is not None and other.middle < piece.middle and not piece.is_beside(other)


def _continues_column(block: Pieces, line: Pieces) -> bool:
    """Return whether a line is the next of a last cell or column that is longer than the others."""
    last = max(block, key=lambda piece: piece.number)
    has_neighbour = any(piece.is_beside(last) for piece in block)
    return has_neighbour and len(line) == 1 and line[0].top - last.bottom < last.height


def _with_columns_apart(blocks: list[Pieces]) -> Iterator[Row]:
    """Yield the blocks as rows. Prose that was drawn across its columns is read down each."""
    start = 0
    while start < len(blocks):
        end, gutter = _sharing_a_gutter(blocks, start)
        pieces = [piece for block in blocks[start:end] for piece in block]
        left = [piece for piece in pieces if piece.right <= gutter]
        right = [piece for piece in pieces if piece.right > gutter]
        if _is_prose(left) and len(right) >= _FEWEST_LINES_IN_A_COLUMN:
            for side in (right, left) if is_right_to_left(pieces) else (left, right):
                yield from _with_columns_apart(_lines(side))
        else:
            yield from map(_as_row, blocks[start:end])
        start = end


def _sharing_a_gutter(blocks: list[Pieces], start: int) -> tuple[int, float]:
    """Return the end of the lines that leave the first one's first gap free, and that gap's x."""
    first = sorted(blocks[start], key=lambda piece: piece.left)
    if len(first) < 2 or not _is_one_line(first):
        return start + 1, 0
    low, high, end = first[0].right, first[1].left, start
    while end < len(blocks) and _is_one_line(blocks[end]):
        before = [piece.right for piece in blocks[end] if piece.left < low]
        after = [piece.left for piece in blocks[end] if piece.left >= low]
        new_low, new_high = max([low, *before]), min([high, *after])
        is_far_below = (
            end > start and blocks[end][0].top - blocks[end - 1][0].bottom > 2 * first[0].height
        )
        if new_low >= new_high or is_far_below:
            break
        low, high, end = new_low, new_high, end + 1
    return max(end, start + 1), low


def _is_one_line(pieces: Pieces) -> bool:
    return all(pieces[0].is_level_with(piece) for piece in pieces)


def _is_prose(column: Pieces) -> bool:
    """Return whether lines fill their column and run on, which a table's cells do not."""
    if len(column) < _FEWEST_LINES_IN_A_COLUMN:
        return False
    width = max(piece.right for piece in column) - min(piece.left for piece in column)
    usual = statistics.median(piece.right - piece.left for piece in column)
    running_on = sum(piece.text[0].isalpha() and not piece.text[0].isupper() for piece in column)
    return usual > 0.7 * width and usual > 10 * column[0].height and running_on > len(column) / 4


def _as_row(block: Pieces) -> Row:
    """Return a block's cells, or a single one with its columns one after another."""
    height = block[0].height
    columns = _split(block, lambda last, new: last.top - new.top > _MOST_LINES_IN_A_CELL * height)
    if len(columns) > 1:
        if in_place := _side_by_side(columns):
            columns = in_place[::-1] if is_right_to_left(block) else in_place
        return [replace(joined(block), text="\n".join(map(_text_of, columns)))]
    cells = _split(block, lambda last, new: new.middle < last.middle or new.is_beside(last))
    if row := _side_by_side(cells):
        return list(map(joined, row))
    return [replace(joined(block), text=_as_drawn(block))]


def _split(pieces: Pieces, is_break: Callable[[Piece, Piece], bool]) -> list[Pieces]:
    runs = [[pieces[0]]]
    for earlier, piece in itertools.pairwise(pieces):
        if is_break(earlier, piece):
            runs.append([])
        runs[-1].append(piece)
    return runs


def _side_by_side(runs: list[Pieces]) -> list[Pieces] | None:
    """Return runs from left to right, or None unless each stands beside the others."""
    runs = sorted(runs, key=lambda run: min(piece.left for piece in run))
    for one, other in itertools.pairwise(runs):
        overlap = max(piece.right for piece in one) - min(piece.left for piece in other)
        if overlap > one[0].height / 2:
            return None
    return runs


def _as_drawn(block: Pieces) -> str:
    texts = [block[0].text]
    for earlier, piece in itertools.pairwise(block):
        texts += [CELL_SEPARATOR if piece.is_level_with(earlier) else "\n", piece.text]
    return "".join(texts)
