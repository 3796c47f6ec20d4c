"""Decodes a stream of token ids into whole characters, and finds stop strings in it."""

import codecs
from collections.abc import Iterable, Sequence

from corral.model.tokenizer import Tokenizer


class Decoder:
    """Decodes one token at a time to the same text as all at once.

    A character's bytes are held until it is whole. Bytes that are no character become U+FFFD.
    """

    def __init__(self, tokenizer: Tokenizer, *, at_start: bool = True) -> None:
        self._tokenizer = tokenizer
        self._drop_space = at_start and tokenizer.drops_leading_space
        self._held = b""

    def feed(self, token_id: int) -> str:
        spelling = self._held + self._tokenizer.bytes_of(token_id)
        if self._drop_space and token_id not in self._tokenizer.special_ids:
            spelling, self._drop_space = spelling.removeprefix(b" "), False
        text, used = codecs.utf_8_decode(spelling, "replace", False)
        self._held = spelling[used:]
        return text

    @property
    def is_in_character(self) -> bool:
        return bool(self._held)

    def flush(self) -> str:
        """Return U+FFFD if the stream ended inside a character."""
        held, self._held = self._held, b""
        return held.decode(errors="replace")

    def decode(self, token_ids: Iterable[int]) -> str:
        return "".join(map(self.feed, token_ids)) + self.flush()


class StopScanner:
    """Cuts a stream of text at the first stop string, however it is split.

    First means first to be complete; of those that end together, the longest.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.match: str | None = None
        self.after_match = ""

    def feed(self, text: str, *, may_stop: bool = True) -> str:
        """Return the text that can no longer become part of a stop string."""
        if not self._stops:
            return text
        old, text = len(self._held), self._held + text
        found = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if may_stop and (at := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        if found:
            end, start, self.match = min(found)
            self._held, self.after_match = "", text[end:]
            return text[:start]
        safe = min(_possible_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Return what was held back: the stream ended without a match."""
        held, self._held = self._held, ""
        return held


def _possible_start(text: str, stop: str) -> int:
    """Return the index of the longest suffix of `text` that could grow into `stop`."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
