"""Tokenizes a long text in overlapping windows, to the same ids as in one piece.

In one piece, a text takes over 100 times its size in memory, and more than linear time. A window's
tokens can be wrong near either of its ends, so two windows are joined where both have the same.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from os.path import commonprefix

from corral.errors import InvalidRequest, quote

Encode = Callable[[str], list[int]]

WINDOW, OVERLAP = 2**16, 2**10
_MAX_WINDOW = 2**18
# A run such as `=====` is tokenized from its left, so a window must start in step with its tokens.
_MAX_SHIFT = 256


@dataclass(frozen=True)
class Seam:
    """A place near the end of a text from which tokenizing can start again."""

    restart: int
    """The offset in the text at which the next window starts."""
    replaced: int
    """How many of the text's last ids the next window gives instead."""
    skipped: int
    """How many of the next window's first ids come before those."""
    expected: list[int]
    """The ids that the next window must begin with."""

    def holds_in(self, window: list[int]) -> bool:
        return window[: len(self.expected)] == self.expected


def encode_in_windows(encode: Encode, text: str) -> Iterator[list[int]]:
    """Yield the text's ids in parts. Refuse a text that cannot be divided exactly."""
    seam, size = Seam(0, 0, 0, []), WINDOW
    window = encode(text[:size])
    while (end := seam.restart + size) < len(text):
        ids = window[seam.skipped :]
        if later := find_seam(encode, text, end, ids, OVERLAP):
            following = encode(text[later.restart : later.restart + WINDOW])
            if later.holds_in(following):
                yield ids[: len(ids) - later.replaced]
                seam, size, window = later, WINDOW, following
                continue
        size *= 2
        window = encode(text[seam.restart : seam.restart + size])
        if not seam.holds_in(window) or size > _MAX_WINDOW:
            raise InvalidRequest(
                f"The text has a very long run, near {quote(text[end - 20 : end])}, whose tokens "
                "depend on its whole length. Break it up with spaces or line ends."
            )
    yield window[seam.skipped :]


def find_seam(encode: Encode, text: str, end: int, ids: list[int], overlap: int) -> Seam | None:
    """Return a seam about `overlap` characters before `end`, up to which the text has `ids`."""
    for restart in range(end - overlap, max(end - overlap - _MAX_SHIFT, 0), -1):
        probe = encode(text[restart:end])
        same = len(commonprefix([probe[::-1], ids[: -len(probe) - 1 : -1]]))  # noqa: RUF071 (no paths)
        if 2 * same >= len(probe) > 0:
            return Seam(restart, same, len(probe) - same, probe[: len(probe) - same // 2])
    return None
