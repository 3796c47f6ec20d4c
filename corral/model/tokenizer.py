"""Turns text into token ids and ids into bytes, and controls what may become a control token."""

import contextlib
import functools
import hashlib
import json
import operator
import os
import re
import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import tokenizers

from corral.errors import SetupError
from corral.model.pairs import PairFormat
from corral.model.windows import encode_in_windows, find_seam
from corral.model.word_cache import WordCache, encode_with, keeps_words_apart

# Put inside a control token's spelling, this keeps the tokenizer from recognising the token. The
# normalizer, which runs next, takes it out again, so the spelling is tokenized in its context like
# any other text. It is random so that no input holds it, and plain so that no template alters it.
_BREAK = f"brk{secrets.token_hex(12)}"

_QUICK_CHARS = 2**14
_STEM_OVERLAP = 512
# A regular expression holds the GIL for as long as it searches, so it gets this much at a time.
_SEARCHED_CHARS = 2**16

# Special in some tokenizers, yet plain text to a grammar.
_READABLE = {"<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]"}
_BRACKETED = re.compile(r"▁?<.+>|\[.+\]")
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """A model's tokenizer. Safe to share between threads."""

    def __init__(self, definition: str) -> None:
        spec = json.loads(definition)
        added = spec["added_tokens"]
        # Added tokens also hold ordinary text, such as runs of spaces; markers are bracketed.
        markers = [t for t in added if t["special"] or _BRACKETED.fullmatch(t["content"])]
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._words = WordCache(self._backend) if keeps_words_apart(self._backend, spec) else None

        self.marker_ids: dict[str, int] = {t["content"]: t["id"] for t in markers}
        """Special tokens and other added markers, such as `<tool_call>`, by their spelling."""
        self.special_ids = frozenset[int](t["id"] for t in added if t["special"])
        hidden = [t for t in added if t["special"] and t["content"] not in _READABLE]
        self.hidden_ids = frozenset[int](t["id"] for t in hidden)
        """The special tokens that are no part of an answer's text."""
        self.escape_hidden = _escaper(t["content"] for t in hidden)
        self.escape_special = _escaper(t["content"] for t in added if t["special"])
        """Make special tokens' spellings in a text encode as plain characters."""
        self.escape_markers = _escaper(self.marker_ids)
        """The same for all markers."""
        self.token_bytes = _byte_table(self._backend, spec)
        """What each id stands for in a text. Special tokens have their spelling."""
        self.bos_ids, self.eos_ids = self._bos_and_eos_ids()
        """What the tokenizer puts before and after a text. Only embeddings take the second."""
        self.drops_leading_space = self._drops_leading_space()
        """Whether decoding drops a first space, which SentencePiece adds to each text."""

    def __len__(self) -> int:
        return len(self.token_bytes)

    def encode(self, text: str) -> list[int]:
        """Encode the text as written. Nothing is added; unescaped markers are control tokens."""
        return joined(self.encode_in_parts(text))

    def encode_in_parts(self, text: str) -> Iterator[list[int]]:
        """Yield the ids of `encode` a part at a time, so that a caller need not hold them all."""
        return encode_in_windows(self._encode_whole, text)

    def encode_continuation(self, text: str) -> list[int]:
        """Like `encode`, for a text that stands in the middle of an answer."""
        return joined(self.encode_continuation_in_parts(text))

    def encode_continuation_in_parts(self, text: str) -> Iterator[list[int]]:
        # After a character that merges with nothing, SentencePiece adds no space.
        lead = "\x02" if self.drops_leading_space else ""
        parts = self.encode_in_parts(lead + text)
        yield next(parts)[len(self.encode(lead)) :]
        yield from parts

    def is_quick_with(self, text: str) -> bool:
        """Return whether encoding the text is likely quicker than handing it to a thread."""
        return self._words is not None and len(text) < _QUICK_CHARS and _BREAK not in text

    def _encode_whole(self, text: str) -> list[int]:
        if _BREAK in text:
            return encode_with(self._escape_aware_backend, text)
        return encode_with(self._backend, text) if self._words is None else self._words.encode(text)

    def encode_prompt_in_parts(self, text: str) -> Iterator[list[int]]:
        """Encode a raw prompt, with a BOS if the tokenizer adds one and the text has none."""
        parts = self.encode_in_parts(text)
        first = next(parts)
        yield first if first[: len(self.bos_ids)] == self.bos_ids else self.bos_ids + first
        yield from parts

    def encode_endings(
        self, stem: str, stem_ids: list[int], endings: list[str]
    ) -> tuple[list[int], list[list[int]]]:
        """Encode a raw prompt with each of the endings, given its ids without any.

        Return a head of ids that all the prompts share, and the tail of each.
        """
        if seam := find_seam(self._encode_whole, stem, len(stem), stem_ids, _STEM_OVERLAP):
            windows = [self.encode(stem[seam.restart :] + ending) for ending in endings]
            if all(map(seam.holds_in, windows)):
                head = stem_ids[: len(stem_ids) - seam.replaced]
                return head, [window[seam.skipped :] for window in windows]
        return [], [joined(self.encode_prompt_in_parts(stem + ending)) for ending in endings]

    @functools.cached_property
    def pair_format(self) -> PairFormat:
        return PairFormat.of(self._backend)

    def bytes_of(self, token_id: int) -> bytes:
        # Models pad their vocabulary, and can emit ids that the tokenizer does not have.
        return self.token_bytes[token_id] if token_id < len(self.token_bytes) else b""

    def id_of(self, piece: str) -> int | None:
        """Return the id of the token that the vocabulary spells so, if there is one."""
        return self._backend.token_to_id(piece)

    def piece(self, token_id: int) -> str:
        """Return a token as the vocabulary spells it, such as `Ġworld`."""
        return self._backend.id_to_token(token_id) or ""

    @functools.cached_property
    def _escape_aware_backend(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that reads escaped markers as plain text.

        It is a third slower, so only texts that have one use it.
        """
        spec = json.loads(self._backend.to_str())
        for token in spec["added_tokens"]:
            # Markers must be looked for before the normalizer runs, not after.
            token["normalized"] &= token["content"] not in self.marker_ids
        unbreak = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        normalizers = [unbreak, *_steps(spec["normalizer"], "normalizers")]
        spec["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        return tokenizers.Tokenizer.from_str(json.dumps(spec))

    def _bos_and_eos_ids(self) -> tuple[list[int], list[int]]:
        """Return the ids that the tokenizer adds before a text, and those that it adds after."""
        encoding = self._backend.encode("a", add_special_tokens=True)
        inner = [index for index, added in enumerate(encoding.special_tokens_mask) if not added]
        return encoding.ids[: inner[0]], encoding.ids[inner[-1] + 1 :]

    def _drops_leading_space(self) -> bool:
        for token_id, spelling in enumerate(self.token_bytes):
            if spelling.startswith(b" ") and spelling[1:].isalpha():
                return not self._backend.decode([token_id]).startswith(" ")
        return False


_in_use = weakref.WeakValueDictionary[bytes, Tokenizer]()
_kept = ContextVar[list[Tokenizer]]("kept")


def load_tokenizer(definition: str) -> Tokenizer:
    """Return the tokenizer of a definition. Models that have the same one share it."""
    key = hashlib.sha256(definition.encode()).digest()
    if (tokenizer := _in_use.get(key)) is None:
        tokenizer = _in_use[key] = Tokenizer(definition)
    _kept.get([]).append(tokenizer)
    return tokenizer


@contextlib.contextmanager
def keeping_tokenizers() -> Iterator[None]:
    """Keep the tokenizers that are loaded in the block until it ends, so none is built twice."""
    token = _kept.set([])
    try:
        yield
    finally:
        _kept.reset(token)


def joined(parts: Iterable[list[int]]) -> list[int]:
    return functools.reduce(operator.iadd, parts, [])


def count_shared(first: Sequence[object], second: Sequence[object]) -> int:
    """Return how many items two lists have in common at their start."""
    for place, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return place
    return min(len(first), len(second))


def find_ids(wanted: list[int], ids: list[int], start: int = 0) -> int | None:
    """Return the first place from `start` at which `ids` go on with `wanted`, if there is one."""
    places = (at for at in range(start, len(ids)) if ids[at] == wanted[0])
    return next((at for at in places if ids[at : at + len(wanted)] == wanted), None)


def unescape(text: str) -> str:
    """Undo the escaping of markers in a text."""
    return text.replace(_BREAK, "")


def _escaper(spellings: Iterable[str]) -> Callable[[str], str]:
    """Return a function that escapes these spellings, so that they encode as plain text."""
    # The normalizer can supply the first character of CodeLlama's `▁<PRE>`.
    stripped = (each.removeprefix("▁") for each in spellings)
    words = [word for word in stripped if len(word) > 1]
    if not words:
        return str
    starts = re.compile(
        "|".join(
            f"{re.escape(first)}(?={_any_of([word[1:] for word in words if word[0] == first])})"
            for first in {word[0] for word in words}
        )
    )
    beginnings = {word[:end] for word in words for end in range(1, len(word))}
    longest = max(map(len, words))

    def escape_slice(text: str, start: int) -> str:
        end = start + _SEARCHED_CHARS
        found = starts.finditer(text, start, end + longest)
        cuts = [start, *(match.end() for match in found if match.start() < end), end]
        return _BREAK.join([text[left:right] for left, right in pairwise(cuts)])

    def escape(text: str) -> str:
        if len(text) > _SEARCHED_CHARS or starts.search(text):
            text = "".join([escape_slice(text, at) for at in range(0, len(text), _SEARCHED_CHARS)])
        # What a template writes next must not complete a marker that the text has begun.
        end = len(text.rstrip())
        for start in reversed(range(max(end - longest, 0), end)):
            if text[start:end] in beginnings:
                return f"{text[: start + 1]}{_BREAK}{text[start + 1 :]}"
        return text

    return escape


def _any_of(words: list[str]) -> str:
    """Return a pattern that matches where any word starts, as a trie: there can be thousands."""
    if "" in words:
        return ""
    groups: dict[str, list[str]] = {}
    for word in words:
        groups.setdefault(word[0], []).append(word)
    branches = []
    for group in groups.values():
        shared = os.path.commonprefix(group)  # noqa: RUF071 (these are not paths)
        branches.append(re.escape(shared) + _any_of([word[len(shared) :] for word in group]))
    return f"(?:{'|'.join(branches)})"


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """Return the steps of a normalizer or decoder, with nested sequences flattened."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [step for inner in stage[key] for step in _steps(inner, key)]


def _byte_table(backend: tokenizers.Tokenizer, spec: dict[str, Any]) -> list[bytes]:
    spell = _piece_decoder({step["type"]: step for step in _steps(spec["decoder"], "decoders")})
    vocabulary: dict[str, int] = backend.get_vocab(with_added_tokens=True)
    table = [b""] * (max(vocabulary.values()) + 1)
    for piece, token_id in vocabulary.items():
        table[token_id] = spell(piece)
    for token in spec["added_tokens"]:
        # Added tokens are stored as text, but SentencePiece's runs of spaces keep their `▁`.
        if token["special"] or token["content"].strip("▁"):
            table[token["id"]] = token["content"].encode()
    return table


def _piece_decoder(decoders: dict[str, dict[str, Any]]) -> Callable[[str], bytes]:
    """Return a function that turns a vocabulary entry into the bytes that it stands for."""
    if "ByteLevel" in decoders:
        # Bytes that print as themselves keep their code point; the rest count up from U+0100.
        hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
        to_latin = {0x100 + index: byte for index, byte in enumerate(hidden)}

        def spell_bytes(piece: str) -> bytes:
            try:
                return piece.translate(to_latin).encode("latin-1")
            except UnicodeEncodeError:
                return piece.encode()

        return spell_bytes

    if "Metaspace" in decoders or "Replace" in decoders:

        def spell_sentencepiece(piece: str) -> bytes:
            if "ByteFallback" in decoders and (byte := _BYTE_PIECE.fullmatch(piece)):
                return bytes.fromhex(byte[1])
            return piece.replace("▁", " ").encode()

        return spell_sentencepiece

    if "WordPiece" in decoders:
        joiner = decoders["WordPiece"]["prefix"]
        return lambda piece: (
            piece.removeprefix(joiner) if piece.startswith(joiner) else f" {piece}"
        ).encode()

    raise SetupError(
        f"Corral cannot decode this tokenizer ({', '.join(decoders) or 'no decoder'}). "
        "It reads byte-level BPE, SentencePiece and WordPiece."
    )
