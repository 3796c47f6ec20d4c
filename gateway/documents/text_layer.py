"""Finds the words on a PDF's page, and where they stand."""

import itertools
import math
import re
import statistics
import unicodedata
from collections.abc import Iterator
from typing import Any

import pypdfium2.raw as raw

from corral.gateway.documents.layout import page_text
from corral.gateway.documents.pieces import RIGHT_TO_LEFT, Piece

# PDFium's mark for a hyphen at a line's end, after which it puts no line break.
_HYPHENS = "\x02\ufffe"
_WORD = re.compile(rf"(\s*)([^\s{_HYPHENS}]*[^\s])")
_RUN = re.compile(rf"{RIGHT_TO_LEFT.pattern}+| |(?:(?!{RIGHT_TO_LEFT.pattern})\S)+")
_UNKNOWN = "\N{REPLACEMENT CHARACTER}"


class TextLayer:
    """The characters of one page, in the order in which PDFium has them."""

    def __init__(self, page: Any) -> None:
        self._layer = page.get_textpage()
        self._raw = self._layer.raw
        codes = [raw.FPDFText_GetUnicode(self._raw, at) for at in range(self._layer.count_chars())]
        # One character for each of PDFium's, so that their places match.
        self._drawn = "".join(chr(code) if 0 < code < 0x110000 else _UNKNOWN for code in codes)
        visible = [at for at, each in enumerate(self._drawn) if not each.isspace()]
        self._sample = visible[:: len(visible) // 50 + 1]

    def text(self) -> str:
        """Return the text in reading order, or "" if the page's fonts make no sense of it."""
        if not self._sample or self._is_garbled():
            return ""
        if not self._runs_across():
            text = self._drawn  # PDFium knows where turned and vertical lines go.
        else:
            text = page_text(self._glyphs() if RIGHT_TO_LEFT.search(self._drawn) else self._words())
        return re.sub(f"[{_HYPHENS}]", "-", text)

    def _words(self) -> Iterator[Piece]:
        for word in _WORD.finditer(self._drawn):
            yield from self._placed(*word.span(2), lead=" " if word[1] else "")

    def _glyphs(self) -> Iterator[Piece]:
        """Like `_words`, but take right-to-left words apart, since PDFium jumbles those."""
        for run in _RUN.finditer(self._drawn):
            if RIGHT_TO_LEFT.match(run[0]):
                for _, glyph in itertools.groupby(range(*run.span()), self._layer.get_charbox):
                    places = list(glyph)
                    piece = self._box(places[0])
                    # It has reversed the letters of a ligature too.
                    piece.text = "".join(self._drawn[at] for at in reversed(places))
                    yield piece
            elif run[0] != " " or not raw.FPDFText_IsGenerated(self._raw, run.start()):
                lead = " " if self._drawn[run.start() - 1].isspace() else ""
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
            yield Piece(lead + self._drawn[start:end], left, right, first.top, first.bottom)

    def _box(self, place: int) -> Piece:
        left, bottom, right, top = self._layer.get_charbox(place, loose=True)
        return Piece("", left, right, -top, -bottom)

    def _runs_across(self) -> bool:
        angles = [raw.FPDFText_GetCharAngle(self._raw, at) for at in self._sample]
        within_words = [at for at in self._sample if self._drawn[at + 1 : at + 2].strip()]
        downward = [at for at in within_words if not self._box(at).is_level_with(self._box(at + 1))]
        is_upright = statistics.median(map(math.cos, angles)) > 0.9
        return is_upright and len(downward) <= len(within_words) / 5

    def _is_garbled(self) -> bool:
        """Return whether most glyphs are in fonts that do not say which characters they show."""

        def is_unknown(place: int) -> bool:
            character = self._drawn[place]
            if character == _UNKNOWN or unicodedata.category(character) in ("Cc", "Co"):
                return True
            return bool(raw.FPDFText_HasUnicodeMapError(self._raw, place))

        return sum(map(is_unknown, self._sample)) > len(self._sample) / 2
