"""The rarer ways to cut off unlikely tokens, which only a checkpoint can ask for."""

import math

import torch
from torch import Tensor

from corral.protocol.wire import Cutoffs, Sampling

# transformers' top-h looks at no more tokens than this.
_TOP_H_TOKENS = 100


def cut_off(logits: Tensor, sampling: Sampling, cutoffs: Cutoffs) -> None:
    """Rule out, in one row of logits, all that is cut off, in the order of transformers.

    Top-k, top-p and min-p come in between, so they are applied here too.
    """
    ranked, token_ids = (logits / sampling.temperature).sort(descending=True)
    places = torch.arange(len(ranked), device=ranked.device)

    def keep(is_kept: Tensor) -> None:
        ranked.masked_fill_(~is_kept, -torch.inf)

    def keep_from(floor: Tensor | float) -> None:
        chances = ranked.softmax(0)
        keep((chances >= floor) | (ranked == ranked.max()))

    if cutoffs.top_h:
        terms = torch.special.entr(ranked[:_TOP_H_TOKENS].softmax(0))
        count = (terms.cumsum(0) <= cutoffs.top_h * terms.sum()).sum()
        keep(places < count.clamp(min=1))
    if 0 < sampling.top_k < len(ranked):
        keep(ranked >= ranked[sampling.top_k - 1])
    if sampling.top_p < 1:
        chances = ranked.softmax(0)
        keep((chances.cumsum(0) - chances < sampling.top_p) | (places == 0))
    if sampling.min_p:
        keep_from(sampling.min_p * ranked.softmax(0).max())
    if cutoffs.typical_p < 1:
        keep(_typical(ranked, cutoffs.typical_p))
    if cutoffs.epsilon:
        keep_from(cutoffs.epsilon)
    if cutoffs.eta:
        floor = math.sqrt(cutoffs.eta) * torch.exp(-_entropy(ranked))
        keep_from(floor.clamp(max=cutoffs.eta))
    is_cut = torch.empty_like(places, dtype=torch.bool).scatter_(0, token_ids, ranked.isneginf())
    logits.masked_fill_(is_cut, -torch.inf)


def _typical(logits: Tensor, mass: float) -> Tensor:
    """Return which tokens are closest to the expected surprise, until they have this mass."""
    distances = (logits.log_softmax(0) + _entropy(logits)).abs()
    nearest, order = distances.sort()
    count = (logits.softmax(0)[order].cumsum(0) < mass).sum(0, keepdim=True)
    return distances <= nearest[count.clamp(max=len(logits) - 1)]


def _entropy(logits: Tensor) -> Tensor:
    entropy: Tensor = torch.special.entr(logits.softmax(0)).sum()
    return entropy
