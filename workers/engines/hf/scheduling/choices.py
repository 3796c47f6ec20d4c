"""The tokens that a step chooses: one after each chunk that completes, and more after a draft."""

import contextlib
from array import array
from collections.abc import Iterator

import numpy as np

from corral.errors import InvalidRequest
from corral.workers.engines.hf.scheduling.sequence import Chunk, Sequence
from corral.workers.sampling.grammar import Matcher
from corral.workers.sampling.history import TokenHistory


class TokenChoice(TokenHistory["array[int]"]):
    """The choice of one token, after these tokens of a sequence."""

    fault = ""
    """Why the grammar cannot go on from here."""
    _is_complete = False

    def __init__(self, sequence: Sequence, tokens: "array[int]") -> None:
        super().__init__(sequence.submit, tokens)
        self.seed = sequence.seed
        self.is_penalized = sequence.is_penalized
        self.logit_bias = sequence.logit_bias

    @property
    def may_stop(self) -> bool:
        # A constraint that is complete outranks min_tokens.
        return super().may_stop or self._is_complete

    def constrain(self, matcher: Matcher, vocab_size: int) -> None:
        bitmask = np.empty(-(-vocab_size // 32), np.uint32)
        try:
            matcher.fill_bitmask(bitmask)
        except InvalidRequest as error:
            self.fault = str(error)
        else:
            self.bitmask = bitmask
            self._is_complete = matcher.complete


def choices_after(chunk: Chunk, vocab_size: int) -> Iterator[TokenChoice]:
    """Yield the choice of the next token, and those that follow if the draft proves right."""
    sequence = chunk.sequence
    tokens, matcher = sequence.tokens, sequence.matcher
    choice = TokenChoice(sequence, tokens)
    if matcher:
        choice.constrain(matcher, vocab_size)
    yield choice
    if not chunk.draft:
        return

    # Not every grammar can take a token back.
    matcher = matcher and matcher.copy()
    for guess in chunk.draft[chunk.accepted :]:
        if choice.fault or guess in sequence.submit.stop_ids:
            return
        tokens = tokens + array("q", [guess])
        choice = TokenChoice(sequence, tokens)
        if matcher:
            with contextlib.suppress(InvalidRequest):  # `constrain` meets it again.
                if not matcher.try_consume(guess):
                    return
            choice.constrain(matcher, vocab_size)
        yield choice
