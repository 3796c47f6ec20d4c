"""Finds the tokens that llama.cpp leaves out of a stream.

It sends no event for a token that ends inside a character. The next event has all of the text
since the last one, but only its own token's id.
"""

import re
from collections.abc import Iterator

from corral.model.tokenizer import Tokenizer

_UNFINISHED = re.compile(rb"(?:[\xc0-\xdf]|[\xe0-\xef].?|[\xf0-\xf7].{0,2})\Z", re.DOTALL)
# A longer run could have too many spellings to list.
_MAX_RUN = 8


class WithheldTokens:
    """The tokens of a vocabulary that llama.cpp may withhold."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        spellings = tokenizer.token_bytes[:vocab_size]
        self._ids = {text: token for token, text in enumerate(spellings) if not text.isascii()}
        self.openers = [token for text, token in self._ids.items() if _UNFINISHED.search(text)]
        """The ids with which a withheld run can start."""

    def runs_before(self, last_id: int, count: int, text: str) -> list[list[int]]:
        """Return each run of `count` withheld tokens that, with `last_id`, spells the text."""
        spelt, last = text.encode(), self._tokenizer.bytes_of(last_id)
        # The replacement character stands for bytes that are not known.
        if "\ufffd" in text or count > _MAX_RUN or not spelt.endswith(last):
            return []
        return list(self._runs(spelt.removesuffix(last), 0, count))

    def _runs(self, text: bytes, start: int, count: int) -> Iterator[list[int]]:
        if not count:
            if start == len(text):
                yield []
            return
        for end in range(start + 1, len(text) + 1):
            token_id = self._ids.get(text[start:end])
            if token_id is not None and _UNFINISHED.search(text[:end]):
                yield from ([token_id, *rest] for rest in self._runs(text, end, count - 1))
