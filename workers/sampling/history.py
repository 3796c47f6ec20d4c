"""What the choice of a sequence's next token depends on."""

import functools
import random
from collections import defaultdict
from collections.abc import Sized
from typing import Generic, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from corral.protocol.wire import BAN, Sampling, Submit, TokenRules

Tokens = TypeVar("Tokens", bound=Sized)

Ids = NDArray[np.int64]


class TokenHistory(Generic[Tokens]):
    """A sequence's settings, and its prompt and answer so far as a list, an array or a tensor."""

    bitmask: NDArray[np.uint32] | None = None
    """A bit for each token id, which is zero if a grammar rules that token out."""

    def __init__(self, submit: Submit, tokens: Tokens) -> None:
        self.submit = submit
        self.tokens = tokens

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.submit.prompt_ids)

    @property
    def may_stop(self) -> bool:
        return self.generated >= self.submit.sampling.min_tokens

    @functools.cached_property
    def seed(self) -> int:
        seed = self.submit.sampling.seed
        return random.getrandbits(64) if seed is None else seed

    @functools.cached_property
    def is_penalized(self) -> bool:
        """Whether a setting changes the logits before a token is drawn from them."""
        sampling = self.submit.sampling
        return bool(
            sampling.logit_bias
            or sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.min_tokens
            or sampling.rules
            or sampling.cutoffs
        )

    @property
    def drawing(self) -> Sampling:
        """The settings that are left for the draw, once the penalties have been applied."""
        sampling = self.submit.sampling
        return replace(sampling, top_k=0, top_p=1.0, min_p=0.0) if sampling.cutoffs else sampling

    @functools.cached_property
    def logit_bias(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The biased ids and their biases. There may be too many to convert in every step."""
        bias = self.submit.sampling.logit_bias
        return np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)


def next_biases(
    rules: TokenRules, tokens: Ids, prompt_length: int, vocab_size: int
) -> dict[int, float]:
    """Return what the rules add to the logits of the token that follows a prompt and its answer."""
    biases = defaultdict[int, float](float)
    for run, bias in rules.sequence_bias:
        if tokens[1 - len(run) :].tolist() == run[:-1]:
            biases[run[-1]] += bias
    banned = _repeating(tokens, tokens, rules.no_repeat_ngram_size)
    banned += _repeating(tokens, tokens[:prompt_length], rules.encoder_no_repeat_ngram_size)
    beginning = prompt_length
    if rules.forced_bos_token_id is not None and prompt_length == 1:
        beginning = 2
        if len(tokens) == 1:
            return {rules.forced_bos_token_id: -BAN}
    if len(tokens) == beginning:
        banned += rules.begin_suppress_tokens
    biases.update(dict.fromkeys(banned, BAN))
    return {token_id: bias for token_id, bias in biases.items() if token_id < vocab_size}


def apply_only_at_first(rules: TokenRules) -> bool:
    """Return whether the rules have nothing to say after an answer's first token."""
    return rules == TokenRules(begin_suppress_tokens=rules.begin_suppress_tokens)


def _repeating(tokens: Ids, source: Ids, size: int) -> list[int]:
    """Return the tokens that would complete a run of this size which the source already has."""
    if not 0 < size <= len(source):
        return []
    runs = sliding_window_view(source, size)
    start = tokens[len(tokens) - size + 1 :]
    return list(runs[(runs[:, :-1] == start).all(axis=1), -1].tolist())
