"""Finds the words on a PDF's page, and where they stand."""

import ctypes
import itertools
import math
import re
import statistics
import unicodedata
from collections.abc import Iterator
from typing import Any

import pypdfium2.raw as raw

from corral.gateway.documents.drawings import Bounds, bounds_of
from corral.gateway.documents.layout import page_text
from corral.gateway.documents.pieces import RIGHT_TO_LEFT, Piece

# PDFium's mark for a hyphen at a line's end, after which it puts no line break.
_HYPHENS = "\x02\ufffe"
_WORD = re.compile(rf"(\s*)([^\s{_HYPHENS}]*[^\s])")
_RUN = re.compile(rf"{RIGHT_TO_LEFT.pattern}+| |(?:(?!{RIGHT_TO_LEFT.pattern})\S)+")
_UNKNOWN = "\N{REPLACEMENT CHARACTER}"
_DIGIT_BEFORE_NUMBER = re.compile(r"\d(?=(\s{0,2})[-+\u2212]?\d)")
# TeX's old fonts draw an accent by itself, and then the letter under it.
_ACCENTS = dict(
    zip(
        "`\u00b4\u02c6\u02dc\u00af\u02d8\u02d9\u00a8\u02da\u02dd\u02c7\u00b8",
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        strict=True,
    )
)
_DOTLESS_I = "\N{LATIN SMALL LETTER DOTLESS I}"
_ACCENTED = re.compile(f"([{''.join(_ACCENTS)}])([A-Za-z{_DOTLESS_I}])")
# The lines of a crooked scan are off by fewer degrees, and a watermark by more.
_MOST_SLANT = 15
_MARGIN = 0.08
_MOST_DIGITS_IN_A_STAMP = 8
# In points.
_THICKEST_RULE, _SHORTEST_RULE = 4, 6


class TextLayer:
    """The characters of one page, in the order in which PDFium has them."""

    def __init__(self, page: Any) -> None:
        self._page = page
        self._load()
        rotation = page.get_rotation()
        if rotation != 90 * self._quarter_turns:
            # PDFium sorts what it takes for a line, so it must see the text upright.
            page.set_rotation(90 * self._quarter_turns)
            self._load()
            page.set_rotation(rotation)

    def _load(self) -> None:
        self._layer = self._page.get_textpage()
        self._raw = self._layer.raw
        codes = [raw.FPDFText_GetUnicode(self._raw, at) for at in range(self._layer.count_chars())]
        # One character for each of PDFium's, so that their places match.
        self._drawn = "".join(chr(code) if 0 < code < 0x110000 else _UNKNOWN for code in codes)
        self._read_as = list(self._drawn)
        visible = [at for at, each in enumerate(self._drawn) if not each.isspace()]
        self._sample = visible[:: len(visible) // 50 + 1]
        quarters = [round(self._angle(at) / 90) % 4 for at in self._sample]
        self._quarter_turns = statistics.mode(quarters or [0])

    def text(self) -> str:
        """Return the text in reading order, or "" if the page's fonts make no sense of it."""
        if not self._sample or self._is_garbled():
            return ""
        if not self._runs_across():
            text = self._drawn  # PDFium knows where vertical lines go.
        else:
            self._mark_raised_numbers()
            self._join_accents()
            words, turned = self._words_and_turned_texts()
            text = "\n".join([page_text(words, self._rules()), *turned])
        return re.sub(f"[{_HYPHENS}]", "-", text)

    def has_only_stamps(self) -> bool:
        """Return whether there is no more than a page number outside the page's margins."""
        left, bottom, right, top = self._page.get_bbox()
        across, down = _MARGIN * (right - left), _MARGIN * (top - bottom)
        inner = self._layer.get_text_bounded(
            left + across, bottom + down, right - across, top - down
        )
        has_letters = any(map(str.isalpha, inner))
        return not has_letters and sum(map(str.isdigit, inner)) <= _MOST_DIGITS_IN_A_STAMP

    def _mark_raised_numbers(self) -> None:
        """Put a caret before an exponent or a note's mark that would read as further digits."""
        for digit in _DIGIT_BEFORE_NUMBER.finditer(self._drawn):
            place = digit.end(1)
            base, raised = self._box(digit.start()), self._box(place)
            is_smaller = raised.height < 0.9 * base.height
            is_higher = base.top < raised.bottom < base.bottom - base.height / 4
            if is_smaller and is_higher and abs(raised.left - base.right) < base.height / 4:
                self._read_as[digit.end() : place] = [""] * len(digit[1])
                self._read_as[place] = "^" + self._drawn[place]

    def _join_accents(self) -> None:
        for pair in _ACCENTED.finditer(self._drawn):
            accent, letter = self._box(pair.start(1)), self._box(pair.start(2))
            if letter.left < (accent.left + accent.right) / 2 < letter.right:
                joined = pair[2].replace(_DOTLESS_I, "i") + _ACCENTS[pair[1]]
                self._read_as[pair.start() : pair.end()] = "", unicodedata.normalize("NFC", joined)

    def _words_and_turned_texts(self) -> tuple[list[Piece], list[str]]:
        """Return the words along the page's lines, and texts such as watermarks that cross them."""
        find_words = self._glyphs if RIGHT_TO_LEFT.search(self._drawn) else self._words
        words: list[Piece] = []
        turned = []
        for slant, start, end in self._stretches():
            if not slant:
                words += find_words(start, end)
                continue
            for line in re.finditer(r"\S[^\r\n]*", self._drawn[start:end]):
                text = "".join(self._read_as[start + line.start() : start + line.end()])
                box = self._box(start + line.start())
                last = words[-1] if words else None
                if last and last.is_level_with(box) and last.right < box.left:
                    # It is a table's heading, and stands in its row.
                    words.append(Piece(f" {text}", box.left, box.right, last.top, last.bottom))
                else:
                    turned.append(text)
        return words, turned

    def _stretches(self) -> Iterator[tuple[int, int, int]]:
        """Yield the slant, the start and the end of each stretch of words in one direction."""

        def slant_of(word: re.Match[str]) -> int:
            slant = (self._angle(word.start(2)) - 90 * self._quarter_turns) % 360
            return round(slant) if _MOST_SLANT < slant < 360 - _MOST_SLANT else 0

        for slant, stretch in itertools.groupby(_WORD.finditer(self._drawn.rstrip()), slant_of):
            words = list(stretch)
            yield slant, words[0].start(), words[-1].end()

    def _words(self, start: int, end: int) -> Iterator[Piece]:
        for word in _WORD.finditer(self._drawn, start, end):
            has_space = any(self._read_as[word.start() : word.start(2)])
            yield from self._placed(*word.span(2), lead=" " if has_space else "")

    def _glyphs(self, start: int, end: int) -> Iterator[Piece]:
        """Like `_words`, but take right-to-left words apart, since PDFium jumbles those."""
        for run in _RUN.finditer(self._drawn, start, end):
            if RIGHT_TO_LEFT.match(run[0]):
                for _, glyph in itertools.groupby(range(*run.span()), self._layer.get_charbox):
                    places = list(glyph)
                    piece = self._box(places[0])
                    # It has reversed the letters of a ligature too.
                    piece.text = "".join(self._drawn[at] for at in reversed(places))
                    yield piece
            elif run[0] != " " or not raw.FPDFText_IsGenerated(self._raw, run.start()):
                lead = " " if self._read_as[run.start() - 1].isspace() else ""
                yield from self._placed(*run.span(), lead)

    def _placed(self, start: int, end: int, lead: str) -> Iterator[Piece]:
        """Yield a word with its box. One that runs over a line's end or a gap is split there."""
        first, last = self._box(start), self._box(end - 1)
        left, right = min(first.left, last.left), max(first.right, last.right)
        is_spread = right - left > 1.5 * (end - start) * max(first.height, last.height)
        if end - start > 1 and (is_spread or not first.is_level_with(last)):
            middle = (start + end) // 2
            yield from self._placed(start, middle, lead)
            yield from self._placed(middle, end, "")
        else:
            text = lead + "".join(self._read_as[start:end])
            yield Piece(text, left, right, first.top, first.bottom)

    def _rules(self) -> list[Piece]:
        rules = []
        for box in map(self._upright, bounds_of(self._page, raw.FPDF_PAGEOBJ_PATH)):
            if box.right - box.left < _THICKEST_RULE and box.height > _SHORTEST_RULE:
                rules.append(box)
        return sorted(rules, key=lambda rule: rule.left + rule.right)

    def _box(self, place: int) -> Piece:
        return self._upright(self._layer.get_charbox(place, loose=True))

    def _upright(self, bounds: Bounds) -> Piece:
        """Return a box on the page as it is held to read most of its text."""
        left, bottom, right, top = bounds
        for _ in range(self._quarter_turns):
            left, bottom, right, top = bottom, -right, top, -left
        return Piece("", left, right, -top, -bottom)

    def _angle(self, place: int) -> float:
        """Return the degrees of a character's baseline. PDFium's own angle counts italics too."""
        matrix = raw.FS_MATRIX()
        raw.FPDFText_GetMatrix(self._raw, place, ctypes.byref(matrix))
        size = raw.FPDFText_GetFontSize(self._raw, place)  # A negative one turns the text over.
        return math.degrees(math.atan2(size * matrix.b, size * matrix.a))

    def _runs_across(self) -> bool:
        within_words = [at for at in self._sample if self._drawn[at + 1 : at + 2].strip()]
        along = [
            at for at in within_words if round(self._angle(at) / 90) % 4 == self._quarter_turns
        ]
        downward = [at for at in along if not self._box(at).is_level_with(self._box(at + 1))]
        return len(downward) <= len(along) / 5

    def _is_garbled(self) -> bool:
        """Return whether most glyphs are in fonts that do not say which characters they show."""

        def is_unknown(place: int) -> bool:
            character = self._drawn[place]
            if character == _UNKNOWN or unicodedata.category(character) in ("Cc", "Co"):
                return True
            return bool(raw.FPDFText_HasUnicodeMapError(self._raw, place))

        return sum(map(is_unknown, self._sample)) > len(self._sample) / 2
