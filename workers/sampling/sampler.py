"""Samples tokens from a batch of logits, each row by its own sequence's settings."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from corral.protocol.wire import Logprob, Sampling
from corral.workers.sampling.history import TokenHistory
from corral.workers.sampling.noise import noise_keys, uniforms
from corral.workers.sampling.penalties import Rows, penalize
from corral.workers.sampling.transfer import upload


class Sampler(Protocol):
    """What this module does with torch, and `triton_sampler` with kernels. Neither reads back."""

    def sample(self, logits: Tensor, histories: Sequence[TokenHistory[Any]]) -> Tensor: ...

    def score(self, logits: Tensor, token_ids: Tensor, alternatives: int) -> Tensor: ...


def choose_tokens(logits: Tensor, rows: Rows) -> Tensor:
    """Return a token for each row of `logits`: by its settings, or else the likeliest.

    It leaves the penalties applied. It reads nothing back from a GPU, so the host can go on to
    prepare the next step.
    """
    penalize(logits, rows)
    return draw_tokens(logits, rows)


def draw_tokens(logits: Tensor, rows: Rows) -> Tensor:
    """Like `choose_tokens`, for logits that have had their penalties. It leaves them unchanged."""
    drawn = [row for row, each in rows.items() if not each.submit.sampling.is_greedy]
    tokens = _argmax(logits)
    # A few rows at a time stay in a CPU's cache, and within the memory that vLLM leaves on a GPU.
    step = 4 if logits.is_cpu else 64
    for part in (drawn[start : start + step] for start in range(0, len(drawn), step)):
        index = upload(part, logits.device, torch.int64)
        tokens[index] = _draw(logits.index_select(0, index), [rows[row] for row in part])
    return tokens


def sample(logits: Tensor, histories: Sequence[TokenHistory[Any]]) -> Tensor:
    """Return a token for each row, or -1 where no token has a chance. Overwrite `logits`."""
    tokens = choose_tokens(logits, dict(enumerate(histories)))
    return tokens.masked_fill_(~logits.amax(dim=-1).isfinite(), -1)


def score(logits: Tensor, token_ids: Tensor, alternatives: int) -> Tensor:
    """Return each row's log-probability of its token, and then its likeliest alternatives.

    An alternative is two numbers, its id and its log-probability. float32 holds any id exactly.
    """
    logprobs = logits.log_softmax(dim=-1)
    values, ids = logprobs.topk(alternatives)
    pairs = torch.stack([ids.float(), values], dim=2).flatten(1)
    return torch.cat([logprobs.gather(1, token_ids[:, None]), pairs], dim=1)


def read_logprob(scores: list[float], alternatives: int) -> Logprob:
    """Return a row of `score`, with this many of its alternatives."""
    pairs = scores[1 : 1 + 2 * alternatives]
    return Logprob(scores[0], list(zip(map(int, pairs[::2]), pairs[1::2], strict=True)))


def _draw(logits: Tensor, histories: Sequence[TokenHistory[Any]]) -> Tensor:
    """Draw a token for each row by an exponential race, with each probability as a rate.

    Unlike a walk along cumulative probabilities, the winner hardly ever depends on the last bits of
    the logits, which vary with the batch. So a seed gives the same text under any load.
    """
    settings = [each.drawing for each in histories]
    probabilities = logits.div_(_column([s.temperature for s in settings], logits)).softmax(dim=-1)
    if any(s.top_k or s.top_p < 1 or s.min_p for s in settings):
        likeliest = probabilities.amax(dim=-1, keepdim=True)
        floors = likeliest * _column([s.min_p for s in settings], logits)
        floors = torch.maximum(floors, _least_kept(probabilities, settings)[:, None])
        probabilities.masked_fill_(probabilities < floors, 0)
    # A seed's numbers depend only on the place in the answer, so a resumed one goes on with them.
    keys = upload(noise_keys(histories), logits.device, torch.int64)
    waits = uniforms(keys, logits.shape[1]).log_().neg_()
    return _argmax(probabilities.div_(waits))


def _argmax(rows: Tensor) -> Tensor:
    # On a CPU, numpy's takes a tenth of the time.
    return torch.from_numpy(rows.numpy().argmax(axis=1)) if rows.is_cpu else rows.argmax(dim=1)


def _least_kept(probabilities: Tensor, settings: list[Sampling], width: int = 128) -> Tensor:
    """Return the lowest probability that top-k and then top-p keep in each row.

    Sorting a whole vocabulary is slow on a CPU and seldom needed, so there this looks at the
    `width` likeliest tokens, and further only for the rows that need it.
    """
    size = probabilities.shape[1]
    top_k = [s.top_k if 0 < s.top_k < size else 0 for s in settings]
    unbounded = [row for row, s in enumerate(settings) if s.top_p < 1 and not top_k[row]]
    width = size if unbounded and not probabilities.is_cpu else min(max(width, *top_k), size)
    values = probabilities.topk(width).values
    k = upload(top_k, values.device, torch.int64)[:, None]
    top_p = _column([s.top_p if s.top_p < 1 else torch.inf for s in settings], values)
    in_top_k = (torch.arange(width, device=values.device) < k) | (k == 0)
    mass = torch.where(k > 0, (values * in_top_k).sum(dim=-1, keepdim=True), 1)
    in_top_p = values.cumsum(dim=-1) - values < top_p * mass
    kept = (in_top_k & in_top_p).sum(dim=-1, keepdim=True).clamp_(min=1)
    least = values.gather(1, kept - 1).masked_fill_((kept == width) & (k == 0), 0)[:, 0]
    if width < size and (rows := [row for row in unbounded if kept[row] == width]):
        least[rows] = _least_kept(probabilities[rows], [settings[row] for row in rows], width * 24)
    return least


def _column(values: list[float], like: Tensor) -> Tensor:
    return upload(values, like.device, like.dtype)[:, None]
