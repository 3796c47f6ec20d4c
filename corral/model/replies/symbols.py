"""Gives each special token a character of its own, so that no text can pass for one."""

import re
from collections.abc import Collection

from corral.model.tokenizer import Tokenizer

# Decoded text never holds half a surrogate pair, so those 2,048 characters are free.
_FIRST = 0xD800
STOPPED, CUT = "\udffe", "\udfff"
"""What follows a reply that the model has ended, and one that a limit has."""
ANY_SYMBOL = "\ud800-\udfff"
"""All of them, as a range in a pattern."""

_SYMBOL = re.compile(f"[{ANY_SYMBOL}]")


class Symbols:
    """The characters that stand for one model's hidden tokens while its reply is parsed."""

    def __init__(self, tokenizer: Tokenizer, literals: str, stop_ids: Collection[int]) -> None:
        hidden = {
            spelling: token_id
            for spelling, token_id in tokenizer.marker_ids.items()
            if token_id in tokenizer.hidden_ids and token_id not in stop_ids
        }
        self.marker_ids = {spelling: i for spelling, i in hidden.items() if spelling in literals}
        """The hidden tokens that the format is written with, by their spelling."""
        symbols = map(chr, range(_FIRST, ord(STOPPED)))
        self._symbols = dict(zip(self.marker_ids | hidden, symbols, strict=False))
        self._spellings = {symbol: spelling for spelling, symbol in self._symbols.items()}
        self.of_tokens = {hidden[spelling]: symbol for spelling, symbol in self._symbols.items()}
        self.of_markers = {i: self.of_tokens[i] for i in self.marker_ids.values()}

    def encode(self, literal: str) -> str:
        """Return a piece of the format with a symbol in place of each hidden token."""
        for spelling in sorted(self.marker_ids, key=len, reverse=True):
            literal = literal.replace(spelling, self._symbols[spelling])
        return literal

    def spell(self, text: str) -> str:
        """Return the text with each symbol spelt out as its token is."""
        return _SYMBOL.sub(lambda symbol: self._spellings.get(symbol[0], ""), text)


def without_symbols(text: str) -> str:
    return text if text.isascii() else _SYMBOL.sub("", text)
