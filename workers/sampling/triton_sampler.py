"""`sampler`'s two functions as Triton kernels, with one program for each row of logits.

They sort nothing, and no row's sums depend on the other rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from corral.workers.sampling import noise
from corral.workers.sampling.history import TokenHistory
from corral.workers.sampling.penalties import penalize
from corral.workers.sampling.transfer import upload

_BLOCK = tl.constexpr(8192)
_WARPS = 16
_INFINITY = tl.constexpr(float("inf"))
_STEP = tl.constexpr(noise.STEP)
_FIRST_MULTIPLIER = tl.constexpr(noise.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(noise.SECOND_MULTIPLIER)


def sample(logits: Tensor, histories: Sequence[TokenHistory[Any]]) -> Tensor:
    """Return a token for each row, or -1 where no token has a chance. Overwrite `logits`."""
    penalize(logits, dict(enumerate(histories)))
    rows, size = logits.shape
    settings: list[float] = []
    for history in histories:
        sampling = history.drawing
        temperature = 0 if sampling.is_greedy else sampling.temperature
        top_k = sampling.top_k if 0 < sampling.top_k < size else 0
        settings += (temperature, top_k, sampling.top_p, sampling.min_p)
    keys = upload(noise.noise_keys(histories), logits.device, torch.int64)
    tokens = torch.empty_like(keys)
    uploaded = upload(settings, logits.device, torch.float32)
    _sample[(rows,)](logits, uploaded, keys, tokens, size, num_warps=_WARPS)
    return tokens


def score(logits: Tensor, token_ids: Tensor, alternatives: int) -> Tensor:
    """Return what `sampler.score` does. Of equally likely alternatives, the lower id is first."""
    rows, size = logits.shape
    scores = logits.new_empty(rows, 1 + 2 * alternatives)
    _score[(rows,)](logits, token_ids, scores, alternatives, size, num_warps=_WARPS)
    return scores


@triton.jit
def _sample(
    logits: tl.tensor, settings: tl.tensor, keys: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr
) -> None:
    number = tl.program_id(0).to(tl.int64)
    row = logits + number * SIZE
    temperature = tl.load(settings + 4 * number)
    top, token = _likeliest_after(row, _INFINITY, -1, SIZE)
    if tl.abs(top) == _INFINITY:
        token = -1
    elif temperature > 0:
        top_k = tl.load(settings + 4 * number + 1).to(tl.int32)
        top_p = tl.load(settings + 4 * number + 2)
        min_p = tl.load(settings + 4 * number + 3)
        key = tl.load(keys + number)
        token = _draw(row, top, temperature, top_k, top_p, min_p, key, SIZE)
    tl.store(tokens + number, token)


@triton.jit
def _draw(
    row: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    key: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Return the winner of the race among the tokens that top-k, top-p and min-p keep."""
    least = tl.full((), -_INFINITY, tl.float32)
    if top_k > 0:
        least = _kth_largest(row, top_k, SIZE)
    beaten = tl.full((), -_INFINITY, tl.float32)
    token = _race(row, top, temperature, least, beaten, min_p, key, SIZE)
    if top_p < 1:
        count, mass = _above(row, top, temperature, least, SIZE)
        mass += tl.maximum(top_k - count, 0) * tl.exp((least - top) / temperature)
        # A winner that top-p keeps has also won among the kept ones. One that it does not keep
        # takes all less likely tokens out of the race with it.
        beaten = tl.load(row + token)
        count, before = _above(row, top, temperature, beaten, SIZE)
        while (count > 0) & (before >= top_p * mass):
            token = _race(row, top, temperature, least, beaten, min_p, key, SIZE)
            beaten = tl.load(row + token)
            count, before = _above(row, top, temperature, beaten, SIZE)
    return token


@triton.jit
def _race(
    row: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    least: tl.tensor,
    beaten: tl.tensor,
    min_p: tl.tensor,
    key: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Return the winner among the logits that are at least `least`, and more than `beaten`."""
    best = tl.full((_BLOCK,), -1, tl.float32)
    winners = tl.zeros((_BLOCK,), tl.int32)
    for first in range(0, SIZE, _BLOCK):
        ids = first + tl.arange(0, _BLOCK)
        logits = tl.load(row + ids, ids < SIZE, -_INFINITY)
        rates = tl.exp((logits - top) / temperature)
        is_kept = (logits >= least) & (logits > beaten) & (rates >= min_p)
        speeds = tl.where(is_kept, rates / -tl.log(_uniforms(key, ids)), -1)
        winners = tl.where(speeds > best, ids, winners)
        best = tl.maximum(speeds, best)
    return tl.min(tl.where(best == tl.max(best), winners, SIZE))


@triton.jit
def _uniforms(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Return the numbers that `noise.uniforms` gives these ids."""
    bits = key + (ids + 1).to(tl.int64) * _STEP
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * _FIRST_MULTIPLIER
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * _SECOND_MULTIPLIER
    highest = (bits >> 41).to(tl.int32) & (2**23 - 1)
    return (highest.to(tl.float32) + 0.5) / 2**23


@triton.jit
def _above(
    row: tl.tensor, top: tl.tensor, temperature: tl.tensor, bound: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """Return how many logits exceed a bound, and their probability over the likeliest one's."""
    counts = tl.zeros((_BLOCK,), tl.int32)
    masses = tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, SIZE, _BLOCK):
        ids = first + tl.arange(0, _BLOCK)
        logits = tl.load(row + ids, ids < SIZE, -_INFINITY)
        counts += (logits > bound).to(tl.int32)
        masses += tl.where(logits > bound, tl.exp((logits - top) / temperature), 0)
    return tl.sum(counts), tl.sum(masses)


@triton.jit
def _kth_largest(row: tl.tensor, k: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Find it by bisection, among the integers that stand for floats."""
    low = tl.full((), -(2**31), tl.int64)
    width = tl.full((), 2**32, tl.int64)
    while width > 1:
        width = width // 2
        middle = (low + width).to(tl.int32)
        counts = tl.zeros((_BLOCK,), tl.int32)
        for first in range(0, SIZE, _BLOCK):
            ids = first + tl.arange(0, _BLOCK)
            bits = tl.load(row + ids, ids < SIZE, -_INFINITY).to(tl.int32, bitcast=True)
            counts += (_ordered(bits) >= middle).to(tl.int32)
        low += tl.where(tl.sum(counts) >= k, width, 0)
    return _ordered(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Turn a float's bits into an integer of the same order, or back."""
    return bits ^ ((bits >> 31) & (2**31 - 1))


@triton.jit
def _likeliest_after(
    row: tl.tensor, logit: tl.tensor, token: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """Return the logit and the id of the token that ranks next after this one.

    A logit that is not a number counts as infinite.
    """
    best = tl.full((_BLOCK,), -_INFINITY, tl.float32)
    winners = tl.full((_BLOCK,), SIZE, tl.int32)
    for first in range(0, SIZE, _BLOCK):
        ids = first + tl.arange(0, _BLOCK)
        logits = tl.load(row + ids, ids < SIZE, -_INFINITY)
        logits = tl.where(logits == logits, logits, _INFINITY)
        is_after = (logits < logit) | ((logits == logit) & (ids > token))
        is_better = is_after & ((logits > best) | (winners == SIZE))
        winners = tl.where(is_better, ids, winners)
        best = tl.where(is_better, logits, best)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, winners, SIZE))


@triton.jit(do_not_specialize=["alternatives"])
def _score(
    logits: tl.tensor,
    token_ids: tl.tensor,
    scores: tl.tensor,
    alternatives: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    row = logits + number * SIZE
    out = scores + number * (1 + 2 * alternatives)
    top, token = _likeliest_after(row, _INFINITY, -1, SIZE)
    mass = _above(row, top, 1.0, -_INFINITY, SIZE)[1]
    tl.store(out, tl.load(row + tl.load(token_ids + number)) - top - tl.log(mass))
    logit = top
    for rank in range(alternatives):
        tl.store(out + 1 + 2 * rank, token.to(tl.float32))
        tl.store(out + 2 + 2 * rank, logit - top - tl.log(mass))
        logit, token = _likeliest_after(row, logit, token, SIZE)
