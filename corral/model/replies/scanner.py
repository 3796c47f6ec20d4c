"""Matches patterns in a text that is still arriving, with the same result for any split.

Whoever reads is a generator, which yields when it needs more text. So a parser of a stream can be
written like one of a whole text.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

from corral.model.replies.symbols import CUT, STOPPED

T = TypeVar("T")

Reading = Generator[None, None, T]
Match = regex.Match[str]
Write = Callable[[str], None]


class Malformed(Exception):
    """The text does not go on as its format demands."""


class Pattern:
    """A regular expression that can also tell whether more text could change its match."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.whole = regex.compile(source, regex.DOTALL)
        # This never matches, but it matches in part wherever an attempt runs into the text's end.
        self.undecided = regex.compile(f"(?>{source})(*FAIL)", regex.DOTALL)


class Scanner:
    """A place in a growing text."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._mark: int | None = None
        """An offset. The text from there on is kept, in `_kept` and then in `_text`."""
        self._kept: list[str] = []
        self._searches: dict[Pattern, tuple[int, int]] = {}
        """Where in `_text` a pattern was searched from, and where it was found undecided."""
        self._length = 0
        """That of the whole text, of which `_text` is the end."""
        self.has_ended = False
        self.passed_from = 0
        """Where in the whole text the piece starts that `until` has passed on last."""

    @property
    def offset(self) -> int:
        """This place, counted from the start of the whole text."""
        return self._length - len(self._text) + self._at

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    @property
    def is_cut(self) -> bool:
        return self._text.endswith(CUT)

    def feed(self, text: str) -> None:
        self._length += len(text)
        if self._mark is not None:
            self._kept.append(self._text[: self._at])
        self._text = self._text[self._at :] + text
        self._at = 0
        self._searches.clear()

    def end(self, *, cut: bool, drop_unread: bool = False) -> None:
        """Add the symbol that ends the text. From here on no reader waits."""
        if drop_unread:
            self._at = len(self._text)
        self.feed(CUT if cut else STOPPED)
        self.has_ended = True

    def mark(self) -> None:
        """Keep the text from here on, so that `rewind` can come back to it."""
        self._mark = self.offset

    def unmark(self) -> None:
        self._mark = None
        self._kept.clear()

    def rewind(self) -> None:
        assert self._mark is not None
        self._restore_kept()
        self._at -= self.offset - self._mark
        self._mark = None

    def put_back(self, text: str) -> None:
        """Undo the reading of the text that was read last."""
        if self._at < len(text):
            self._restore_kept()
        if self._at >= len(text):
            self._at -= len(text)
        else:
            self._text, self._at = text + self.unread, 0
            self._searches.clear()

    def peek(self, pattern: Pattern) -> Reading[Match | None]:
        """Return the pattern's match at this place, and stay here."""
        while not self.has_ended and pattern.undecided.match(self._text, self._at, partial=True):
            yield
        return pattern.whole.match(self._text, self._at)

    def take(self, pattern: Pattern) -> Reading[Match | None]:
        """Return the pattern's match at this place, and move past it."""
        if found := (yield from self.peek(pattern)):
            self._at = found.end()
        return found

    def expect(self, pattern: Pattern) -> Reading[Match]:
        """Like `take`, but raise `Malformed` if the pattern does not match."""
        if found := (yield from self.take(pattern)):
            return found
        raise Malformed

    def until(self, pattern: Pattern, write: Write) -> Reading[Match | None]:
        """Pass on the text before the pattern's next match, as soon as it is sure to be before it.

        Return the match and move past it, or return None at the end of the text.
        """
        while True:
            text, start = self._text, self._at
            end = len(text) - self.has_ended
            found = pattern.whole.search(text, start)
            if not self.has_ended:
                end = self._undecided_from(pattern)
                if found and found.start() >= end:
                    found = None
            if found:
                end = found.start()
            self.passed_from = self.offset
            self._at = found.end() if found else end
            if end > start:
                write(text[start:end])
            if found or self.has_ended:
                return found
            yield

    def _undecided_from(self, pattern: Pattern) -> int:
        """Return the first place from here at which more text could change the pattern's match.

        The search runs to the text's end, so it is not repeated for each match in a long text.
        """
        searched_from, place = self._searches.get(pattern, (0, -1))
        if not searched_from <= self._at <= place:
            found = pattern.undecided.search(self._text, self._at, partial=True)
            place = found.start() if found else len(self._text)
            self._searches[pattern] = self._at, place
        return place

    def _restore_kept(self) -> None:
        if self._kept:
            kept = "".join(self._kept)
            self._text = kept + self._text
            self._at += len(kept)
            self._kept.clear()
            self._searches.clear()
