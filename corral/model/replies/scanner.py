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
        self.whole = regex.compile(source, regex.DOTALL)
        # This never matches, but it matches in part wherever an attempt runs into the text's end.
        self.undecided = regex.compile(f"(?>{source})(*FAIL)", regex.DOTALL)


class Scanner:
    """A place in a growing text."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._mark: int | None = None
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
        if self._mark is None:
            self._text, self._at = self._text[self._at :] + text, 0
        else:
            self._text += text

    def end(self, *, cut: bool, drop_unread: bool = False) -> None:
        """Add the symbol that ends the text. From here on no reader waits."""
        if drop_unread:
            self._at = len(self._text)
        self.feed(CUT if cut else STOPPED)
        self.has_ended = True

    def mark(self) -> None:
        """Keep the text from here on, so that `rewind` can come back to it."""
        self._mark = self._at

    def unmark(self) -> None:
        self._mark = None

    def rewind(self) -> None:
        assert self._mark is not None
        self._at, self._mark = self._mark, None

    def put_back(self, text: str) -> None:
        """Undo the reading of the text that was read last."""
        if self._at >= len(text):
            self._at -= len(text)
        else:
            self._text, self._at = text + self.unread, 0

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
            if not self.has_ended and (open := pattern.undecided.search(text, start, partial=True)):
                end = open.start()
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


def read_whole(text: str, read: Callable[[Scanner], Reading[T]]) -> T:
    """Return what a reader makes of a text that is already whole."""
    scanner = Scanner()
    scanner.feed(text)
    scanner.end(cut=False)
    try:
        next(read(scanner))
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise AssertionError("a reader waits for a text that has ended")
