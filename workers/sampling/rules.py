"""Turns a checkpoint's rules about runs of tokens into biases for the next token. No torch."""

from collections import defaultdict

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from corral.protocol.wire import BAN, TokenRules

Ids = NDArray[np.int64]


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
