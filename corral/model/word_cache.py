"""Caches the tokens of words, because most words of a prompt have come before.

`benchmarks/word_cache.py` measures what that gains, by the kind of text.
"""

import functools
import itertools
import operator
import re
import string
from typing import Any

from tokenizers import Tokenizer

# A word starts at a space that follows something visible. In most texts every space does, and
# `str.split` is four times as quick.
_WORD_GAP, _SECOND_SPACE = re.compile(r" (?<=\S )"), re.compile(r" (?<!\S )")
# About 6 MB.
_MAX_WORDS, _MAX_LENGTH = 2**15, 48
# With one object for each id, a token in a list takes 8 bytes in place of 40.
_SHARED_IDS: dict[int, int] = {}

_ENDINGS = [
    *string.punctuation,
    "a",
    "Ab",
    "A",
    "7",
    "1234",
    "'s",
    "é",
    "e\u0301",
    "東",
    "。",
    "🦩",
]
_BEGINNINGS = [" ", " a", " A", " 7", " .", " 's", " 東", " \u0301", "  a", " \n", " \t\n a"]


def encode_with(backend: Tokenizer, text: str) -> list[int]:
    """Encode a text as a batch of one, which frees the GIL but wakes no pool of threads."""
    ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return list(map(_SHARED_IDS.setdefault, ids, ids))


class WordCache(dict[str, tuple[int, ...]]):
    """Encodes text word by word, for a tokenizer that `keeps_words_apart`. It is thread-safe.

    It holds each word's tokens after a space. A word is tokenized when it is first looked up.
    """

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend

    def encode(self, text: str) -> list[int]:
        first, *words = _WORD_GAP.split(text) if _SECOND_SPACE.search(text) else text.split(" ")
        ids = encode_with(self._backend, first)
        return functools.reduce(operator.iadd, map(self.__getitem__, words), ids)

    def __missing__(self, word: str) -> tuple[int, ...]:
        ids = tuple(encode_with(self._backend, f" {word}"))
        if len(word) <= _MAX_LENGTH:
            if len(self) >= _MAX_WORDS:
                self.clear()  # Cheaper than keeping an order, and common words are soon back.
            self[word] = ids
        return ids


def keeps_words_apart(backend: Tokenizer, spec: dict[str, Any]) -> bool:
    """Return whether a word's tokens never depend on its neighbours, as in byte-level BPE."""
    if (
        not backend.pre_tokenizer
        or spec["model"].get("dropout")
        or spec["normalizer"] not in (None, {"type": "NFC"})
        or any(t["rstrip"] or re.search(r"\S ", t["content"]) for t in spec["added_tokens"])
    ):
        return False

    def split(text: str) -> list[str]:
        return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    return all(
        split(f" {before}{after}") == split(f" {before}") + split(after)
        for before, after in itertools.product(_ENDINGS, _BEGINNINGS)
    )
