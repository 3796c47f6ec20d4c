"""Finds grammars that compile, but would overwork llguidance in the middle of an answer.

llguidance builds a regex's states as tokens reach them, and gives up if one step builds too many.
Single bytes reach few states, so this takes a few steps with a vocabulary of long, mixed tokens.
"""

import functools
import random
import string

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

_STEPS = 12
# Half of what a worker allows, since its vocabulary is another one.
_STEP_FUEL = 100_000
_ALPHABETS = (string.ascii_lowercase, string.ascii_uppercase, string.digits, "!#%*-./=@_ ", "éя—中")


@functools.lru_cache(maxsize=256)
def is_too_complex(grammar: str) -> bool:
    """Return whether a worker may fail to follow a grammar, or to join its regexes at all."""
    limits = LLParserLimits(step_lexer_fuel=_STEP_FUEL, verbose_errors=False)
    matcher = LLMatcher(_tokenizer(), grammar, log_level=0, limits=limits)
    chance = random.Random(0)
    for _ in range(_STEPS):
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]
        if matcher.is_error() or not allowed:
            break
        matcher.consume_token(chance.choice([byte for byte in allowed if byte < 128] or allowed))
    return any(sign in matcher.get_error() for sign in ("lexer", "Unable to determine"))


@functools.cache
def _tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary()))


class _Vocabulary:
    """Every byte, and words that each mix a few kinds of character."""

    bos_token_id = None

    def __init__(self) -> None:
        chance = random.Random(0)
        words = {
            "".join(chance.choices("".join(chance.sample(_ALPHABETS, kinds)), k=length)).encode()
            for kinds, longest in ((1, 64), (2, 16), (3, 8))
            for length in range(2, longest + 1)
            for _ in range(12)
        }
        self.tokens = [*(bytes([byte]) for byte in range(256)), *sorted(words), b"\xff<end>"]
        self.eos_token_id = len(self.tokens) - 1

    def __call__(self, text: bytes) -> list[int]:
        return list(text)
