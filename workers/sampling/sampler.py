"""Samples tokens from logits, each row by its own sequence's settings."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from corral.protocol.wire import Logprob, Sampling
from corral.workers.sampling.history import History

# Below this, dividing by the temperature overflows, and the result is greedy anyway.
_GREEDY_BELOW = 1e-5


def constrain(row: Tensor, sequence: History) -> None:
    """Mask the tokens that the grammar forbids. Raise if the grammar proves too costly."""
    if sequence.matcher:
        allowed = torch.frombuffer(sequence.matcher.allowed(), dtype=torch.uint8)
        row.masked_fill_(allowed.to(row.device) == 0, -torch.inf)


def sample(logits: Tensor, sequences: Sequence[History]) -> list[int | None]:
    """Return a token for each row, or None where no token has a chance. Overwrite `logits`."""
    for row, sequence in zip(logits, sequences, strict=True):
        _adjust(row, sequence)
    best, tokens = logits.max(dim=-1)
    rows = [i for i, s in enumerate(sequences) if s.submit.sampling.temperature >= _GREEDY_BELOW]
    if rows:
        tokens[rows] = _draw(logits[rows], [sequences[row] for row in rows])
    return [
        token if finite else None
        for token, finite in zip(tokens.tolist(), best.isfinite().tolist(), strict=True)
    ]


def score(logits: Tensor, token_ids: list[int], alternatives: int) -> list[Logprob]:
    """Return each row's log-probability of its token, with the likeliest alternatives."""
    logprobs = logits.log_softmax(dim=-1, dtype=torch.float32)
    asked = torch.tensor([[token] for token in token_ids], device=logits.device)
    ids = torch.cat([logprobs.topk(min(alternatives, logits.shape[1])).indices, asked], dim=1)
    return [
        Logprob(values[-1], list(zip(row[:-1], values[:-1], strict=True)))
        for row, values in zip(ids.tolist(), logprobs.gather(1, ids).tolist(), strict=True)
    ]


def _adjust(row: Tensor, sequence: History) -> None:
    """Apply the logit bias, the penalties and `min_tokens` to a row, in place."""
    submit, sampling = sequence.submit, sequence.submit.sampling
    if sampling.logit_bias:
        biased, biases = sequence.logit_bias
        row[torch.from_numpy(biased).to(row.device)] += torch.from_numpy(biases).to(row)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.from_numpy(np.unique(sequence.tokens)).to(row.device)
        row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
    if (sampling.presence_penalty or sampling.frequency_penalty) and sequence.generated:
        ids, counts = np.unique(sequence.tokens[-sequence.generated :], return_counts=True)
        penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
        row[torch.from_numpy(ids).to(row.device)] -= row.new_tensor(penalties.tolist())
    # A constraint that is complete outranks min_tokens.
    if sequence.generated < sampling.min_tokens and not (
        sequence.matcher and sequence.matcher.complete
    ):
        row[[stop for stop in submit.stop_ids if stop < len(row)]] = -torch.inf


def _draw(logits: Tensor, sequences: Sequence[History]) -> Tensor:
    """Draw a token for each row by an exponential race, with each probability as a rate.

    Unlike a walk along cumulative probabilities, the winner hardly ever depends on the last bits of
    the logits, which vary with the batch. So a seed gives the same text under any load.
    """
    settings = [sequence.submit.sampling for sequence in sequences]
    temperatures = logits.new_tensor([[sampling.temperature] for sampling in settings])
    probabilities = logits.div_(temperatures).softmax(dim=-1)
    if any(s.top_k or s.top_p < 1 or s.min_p for s in settings):
        floors = probabilities.amax(dim=-1) * logits.new_tensor([s.min_p for s in settings])
        floors = torch.maximum(floors, _least_kept(probabilities, settings))
        probabilities.masked_fill_(probabilities < floors[:, None], 0)
    waits = torch.rand_like(probabilities)
    for row, sequence in zip(waits, sequences, strict=True):
        if (seed := sequence.submit.sampling.seed) is not None:
            # Keyed by position, so a resumed sequence goes on with the same numbers.
            generator = np.random.default_rng([seed, sequence.generated])
            row.copy_(torch.from_numpy(generator.random(len(row), dtype=np.float32)))
    return probabilities.div_(waits.clamp_(min=1e-30).log_().neg_()).argmax(dim=-1)


def _least_kept(probabilities: Tensor, settings: list[Sampling], width: int = 128) -> Tensor:
    """Return the lowest probability that top-k and then top-p keep in each row.

    Sorting a whole vocabulary is slow and seldom needed, so this looks at the `width` likeliest
    tokens, and further only for the rows that need it.
    """
    size = probabilities.shape[1]
    top_k = [s.top_k if 0 < s.top_k < size else 0 for s in settings]
    width = min(max(width, *top_k), size)
    values = probabilities.topk(width).values
    k = torch.tensor(top_k, device=values.device)[:, None]
    top_p = values.new_tensor([[s.top_p if s.top_p < 1 else torch.inf] for s in settings])
    in_top_k = (torch.arange(width, device=values.device) < k) | (k == 0)
    mass = torch.where(k > 0, (values * in_top_k).sum(dim=-1, keepdim=True), 1)
    kept = (in_top_k & (values.cumsum(dim=-1) - values < top_p * mass)).sum(dim=-1).clamp_(min=1)
    least = values.gather(1, kept[:, None] - 1)[:, 0]

    open_ended = [
        row for row, count in enumerate(kept.tolist()) if count == width and not top_k[row]
    ]
    least[open_ended] = 0
    if width < size and (rows := [row for row in open_ended if settings[row].top_p < 1]):
        least[rows] = _least_kept(probabilities[rows], [settings[row] for row in rows], width * 24)
    return least
