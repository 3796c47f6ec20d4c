"""Holds a sequence to its grammar, with llguidance, on any engine."""

import functools

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from corral.errors import InvalidRequest, first_line
from corral.model.tokenizer import Tokenizer, load_tokenizer
from corral.protocol.profile import Profile
from corral.protocol.wire import Submit


class Matcher:
    """Tracks one sequence's place in its grammar. It is never shared."""

    def __init__(self, state: LLMatcher) -> None:
        self._state = state

    @property
    def complete(self) -> bool:
        """Whether only a stop id can follow."""
        return self._state.is_stopped()

    @property
    def satisfied(self) -> bool:
        """Whether the text so far is a valid whole, though more may be allowed."""
        return self._state.is_accepting()

    def copy(self) -> "Matcher":
        return Matcher(self._state.deep_copy())

    def allowed(self) -> bytearray:
        """Return a byte for each token id, which is zero if that token may not come next."""
        mask = bytearray(self._state.compute_logit_bias())
        self._check()
        return mask

    def fill_bitmask(self, row: NDArray[np.uint32]) -> None:
        """Write a bit for each token id, which is zero if that token may not come next."""
        row[:] = np.frombuffer(self._state.compute_bitmask(), np.uint32, len(row))
        self._check()

    def consume(self, token_ids: list[int]) -> None:
        self._state.consume_tokens(token_ids)
        self._check()

    def try_consume(self, token_id: int) -> bool:
        """Consume a token if it may come next, and return whether it may."""
        consumed = self._state.try_consume_tokens([token_id])
        self._check()
        return bool(consumed)

    def rollback(self, count: int) -> None:
        self._state.rollback(count)

    def take_forced(self, limit: int) -> list[int]:
        """Consume and return the tokens that are the only way forward."""
        forced = self._state.compute_ff_tokens()[:limit]
        self.consume(forced)
        return forced

    def _check(self) -> None:
        if self._state.is_error():
            fault = first_line(self._state.get_error())[:300]
            raise InvalidRequest(f"The constraint cannot be followed: {fault}")


class Grammars:
    """Makes matchers, and caches compiled grammars.

    Compiling releases the GIL, so any thread may ask.
    """

    def __init__(self, profile: Profile, vocab_size: int) -> None:
        self._compiled = functools.lru_cache(maxsize=64)(self._compile)
        vocabulary = _Vocabulary(
            load_tokenizer(profile.tokenizer), sorted(profile.stop_ids), vocab_size
        )
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.stop_ids)

    def matcher(self, submit: Submit) -> Matcher:
        """Return a new matcher, advanced past the tokens that the submit resumes from."""
        matcher = Matcher(self._compiled(submit.grammar or "").deep_copy())
        matcher.consume(submit.resume_ids)
        return matcher

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(
            self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )


class _Vocabulary:
    """The tokenizer as llguidance needs it.

    It uses the gateway's own table of bytes, so what a grammar accepts is what the client reads.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, stop_ids: list[int], size: int) -> None:
        self._tokenizer = tokenizer
        self.stop_ids = [stop for stop in stop_ids if stop < size] or [0]
        self.eos_token_id = self.stop_ids[0]
        silent = tokenizer.hidden_ids.union(stop_ids)
        spellings = (b"" if token in silent else tokenizer.bytes_of(token) for token in range(size))
        # llguidance keeps a token that starts with 0xFF out of all text.
        self.tokens = [
            spelling or b"\xff<[%d]>" % token for token, spelling in enumerate(spellings)
        ]
        self._byte_ids = {
            spelling[0]: token for token, spelling in enumerate(self.tokens) if len(spelling) == 1
        }

    def __call__(self, text: bytes) -> list[int]:
        """Return tokens that spell exactly `text`, which stands in the middle of an answer."""
        tokenizer = self._tokenizer
        ids = tokenizer.encode_continuation(tokenizer.escape_hidden(text.decode(errors="replace")))
        if b"".join(self.tokens[token] for token in ids if token < len(self.tokens)) == text:
            return ids
        # The tokenizer has normalized the text.
        return [self._byte_ids[byte] for byte in text if byte in self._byte_ids]
