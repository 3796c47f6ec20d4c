"""Joins the words of a PDF's page into pieces of lines, each in the order in which it is read."""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

RIGHT_TO_LEFT = re.compile("[\u0590-\u065f\u066a-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
"""A character of such a script. Arabic digits are not among them."""

# In heights of a line. A space is about a quarter.
_NARROWEST_SPACE, _WIDEST_SPACE = 0.18, 0.9


@dataclass(slots=True)
class Piece:
    """Text on one line with no wide gap in it. The y axis points down."""

    text: str
    left: float
    right: float
    top: float
    bottom: float
    number: int = 0
    """Its place in the order of drawing."""
    rule: int | None = None
    """The x of the nearest upright rule on its left, which the cells of a column share."""

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2

    def is_level_with(self, other: "Piece") -> bool:
        return abs(self.middle - other.middle) < max(self.height, other.height) / 2

    def is_beside(self, other: "Piece") -> bool:
        return self.left > other.right or other.left > self.right


Pieces = list[Piece]


def pieces_of(words: Iterable[Piece], rules: Pieces) -> Pieces:
    """Return the pieces in the order of drawing. A word begins with a space if one was drawn.

    `rules` are the page's upright lines, from left to right.
    """
    pieces: Pieces = []
    for line in _drawn_lines(words):
        in_place = sorted(line, key=lambda word: word.left)
        level = line[0].middle
        crossing = [
            (rule.left + rule.right) / 2 for rule in rules if rule.top < level < rule.bottom
        ]
        groups = [[in_place[0]]]
        for earlier, word in itertools.pairwise(in_place):
            if _are_apart(earlier, word, crossing):
                groups.append([])
            groups[-1].append(word)
        for group in reversed(groups) if is_right_to_left(line) else groups:
            text = _text_of(group, is_as_drawn=in_place == line)
            right, tallest = max(word.right for word in group), max(group, key=lambda w: w.height)
            if text:
                box = group[0].left, right, tallest.top, tallest.bottom
                before = bisect.bisect(crossing, group[0].left)
                rule = round(crossing[before - 1]) if before else None
                pieces.append(Piece(text, *box, number=len(pieces), rule=rule))
    return pieces


def joined(pieces: Pieces) -> Piece:
    """Return one piece with the text of all, in a box around them."""
    return Piece(
        " ".join(piece.text for piece in pieces),
        left=min(piece.left for piece in pieces),
        right=max(piece.right for piece in pieces),
        top=min(piece.top for piece in pieces),
        bottom=max(piece.bottom for piece in pieces),
        rule=pieces[0].rule,
    )


def _are_apart(earlier: Piece, word: Piece, rules: list[float]) -> bool:
    """Return whether more than a space lies between two words: a wide gap, or a table's rule."""
    gap, height = word.left - earlier.right, max(earlier.height, word.height)
    is_ruled = bisect.bisect(rules, earlier.right) < bisect.bisect(rules, word.left)
    return gap > (_NARROWEST_SPACE if is_ruled else _WIDEST_SPACE) * height


def _drawn_lines(words: Iterable[Piece]) -> Iterator[Pieces]:
    line: Pieces = []
    for word in words:
        if line and not line[0].is_level_with(word):
            yield line
            line = []
        line.append(word)
    if line:
        yield line


def _text_of(words: Pieces, *, is_as_drawn: bool) -> str:
    """Return the text of words or glyphs that are given from left to right."""
    if any(RIGHT_TO_LEFT.search(word.text) for word in words):
        return _in_both_directions(_by_spaces(words), goes_left=is_right_to_left(words))
    if is_as_drawn:
        return " ".join("".join(word.text for word in words).split())
    return " ".join("".join(word) for word in _by_spaces(words))


def _by_spaces(glyphs: Pieces) -> list[list[str]]:
    """Group glyphs into words, by the spaces among them and the gaps between them."""
    narrowest = _NARROWEST_SPACE * max(glyph.height for glyph in glyphs)
    words: list[list[str]] = [[]]
    right = glyphs[0].left
    for glyph in glyphs:
        text = glyph.text.strip()
        if not text or glyph.left - right > narrowest:
            words.append([])
        if text and words[-1] and unicodedata.combining(text[0]):
            words[-1][-1] += text  # A vowel sign follows its letter, in either direction.
        elif text:
            words[-1].append(text)
        right = max(right, glyph.right)
    return [word for word in words if word]


def _in_both_directions(words: list[list[str]], *, goes_left: bool) -> str:
    """Order words by the line's direction, and each run of the other script by its own."""
    spelt = []
    for glyphs in reversed(words) if goes_left else words:
        if any(map(RIGHT_TO_LEFT.search, glyphs)):
            spelt.append("".join(reversed(glyphs)))
        elif goes_left:  # What ends the sentence stands on the word's left.
            spelt.append(re.sub(r"^([.,:;!?]+)(.+)", r"\2\1", "".join(glyphs)))
        else:
            spelt.append("".join(glyphs))

    def goes_against(word: str) -> bool:
        return any(map(str.isalpha, word)) and bool(RIGHT_TO_LEFT.search(word)) != goes_left

    ordered: list[str] = []
    for is_against, run in itertools.groupby(spelt, goes_against):
        ordered += list(run)[:: -1 if is_against else 1]
    return " ".join(ordered)


def is_right_to_left(pieces: Pieces) -> bool:
    """Return whether most letters are of scripts such as Arabic and Hebrew."""
    text = "".join(piece.text for piece in pieces)
    leftward = len(RIGHT_TO_LEFT.findall(text))
    return leftward > 0 and 2 * leftward > sum(map(str.isalpha, text))
