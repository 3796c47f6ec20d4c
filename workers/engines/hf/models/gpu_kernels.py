"""What fused layers run between their products on a GPU: one Triton kernel for each gap.

Each rounds its result once, and treats a row alike in any batch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from corral.workers.engines.hf.models.fused import Kernels, head_counts, head_norms
from corral.workers.engines.hf.runner.batch import ForwardBatch

_NUMBERS = 4096
"""About how many a program takes. That is several rows, where they are short."""
_WARPS = 8


class _Norm:
    def __init__(self, stock: Any, update_scale: float) -> None:
        self._weight = stock.weight.detach()
        self._epsilon = stock.variance_epsilon
        self._update_scale = float(update_scale)

    def __call__(self, hidden: Tensor, update: Tensor | None = None) -> Tensor:
        rows, size = hidden.shape
        out = torch.empty_like(hidden)
        width = triton.next_power_of_2(size)
        each = max(_NUMBERS // width, 1)
        _add_and_norm[(triton.cdiv(rows, each),)](
            hidden,
            update,
            self._weight,
            out,
            rows,
            UPDATE_SCALE=self._update_scale,
            EPSILON=self._epsilon,
            SIZE=size,
            WIDTH=width,
            ROWS=each,
            num_warps=_WARPS,
        )
        return out


class _Rotary:
    order: Tensor | slice = slice(None)

    def __init__(self, attention: Any) -> None:
        self._counts = head_counts(attention)
        self._norms, self._epsilon = head_norms(attention)

    def __call__(
        self, heads: Tensor, angles: tuple[Tensor, Tensor], batch: ForwardBatch, number: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens, count, size = heads.shape
        query_heads, key_heads, _ = self._counts
        like_a_key = heads[:, :key_heads]
        keys, values = batch.cache.layer(number, like_a_key, like_a_key)
        query = heads.new_empty(tokens, query_heads, size)
        width = triton.next_power_of_2(size // 2)
        each = _NUMBERS // (2 * width)
        _rotate_and_store[(triton.cdiv(tokens * count, each),)](
            heads,
            *angles,
            *self._norms,
            batch.slots,
            query,
            keys,
            values,
            tokens,
            EPSILON=self._epsilon,
            QUERY_HEADS=query_heads,
            KEY_HEADS=key_heads,
            HALF=size // 2,
            WIDTH=width,
            HEADS=each,
            num_warps=_WARPS,
        )
        return query, keys, values


def _silu_gate(gate_up: Tensor) -> Tensor:
    rows, size = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, size)
    width = min(triton.next_power_of_2(size), _NUMBERS)
    each = _NUMBERS // width
    grid = triton.cdiv(rows, each), triton.cdiv(size, width)
    _gate[grid](gate_up, out, rows, SIZE=size, WIDTH=width, ROWS=each, num_warps=_WARPS)
    return out


@triton.jit(do_not_specialize=["rows"])
def _add_and_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    UPDATE_SCALE: tl.constexpr,
    EPSILON: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    axis = tl.arange(0, WIDTH)[None, :]
    exists = (row < rows) & (axis < SIZE)
    places = row * SIZE + axis
    total = tl.load(hidden + places, exists, 0).to(tl.float32)
    if update is not None:
        total += tl.load(update + places, exists, 0).to(tl.float32) * UPDATE_SCALE
        tl.store(hidden + places, total, exists)
    total *= tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) / SIZE + EPSILON)
    tl.store(out + places, total * tl.load(weight + axis, axis < SIZE, 0), exists)


@triton.jit(do_not_specialize=["tokens"])
def _rotate_and_store(
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    EPSILON: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Take some of the heads. A token's are its queries, then its keys and then its values."""
    number = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None]
    token = number // (QUERY_HEADS + 2 * KEY_HEADS)
    head = number % (QUERY_HEADS + 2 * KEY_HEADS)
    axis = tl.arange(0, WIDTH)[None, :]
    is_inside = axis < HALF
    exists = is_inside & (token < tokens)
    is_query = exists & (head < QUERY_HEADS)
    is_value = exists & (head >= QUERY_HEADS + KEY_HEADS)
    is_key = exists & ~is_query & ~is_value

    source = heads + number.to(tl.int64) * 2 * HALF + axis
    first = tl.load(source, exists, 0).to(tl.float32)
    second = tl.load(source + HALF, exists, 0).to(tl.float32)
    slot = tl.load(slots + token, token < tokens, 0)
    cached = (slot * KEY_HEADS + head - QUERY_HEADS) * 2 * HALF + axis
    _store_halves(values + cached - KEY_HEADS * 2 * HALF, first, second, is_value, HALF)

    if query_norm is not None:
        squares = tl.sum(first * first + second * second, 1, keep_dims=True)
        scale = tl.rsqrt(squares / (2 * HALF) + EPSILON)
        first *= scale * _either(query_norm + axis, key_norm + axis, is_query, is_inside)
        second *= scale * _either(
            query_norm + HALF + axis, key_norm + HALF + axis, is_query, is_inside
        )

    own_cos = tl.load(cos + token * 2 * HALF + axis, exists, 0).to(tl.float32)
    own_sin = tl.load(sin + token * 2 * HALF + axis, exists, 0).to(tl.float32)
    first, second = first * own_cos - second * own_sin, second * own_cos + first * own_sin
    query = queries + (token * QUERY_HEADS + head).to(tl.int64) * 2 * HALF + axis
    _store_halves(query, first, second, is_query, HALF)
    _store_halves(keys + cached, first, second, is_key, HALF)


@triton.jit
def _either(one: tl.tensor, other: tl.tensor, is_one: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(is_one, tl.load(one, mask, 0), tl.load(other, mask, 0)).to(tl.float32)


@triton.jit
def _store_halves(
    target: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(target, first, mask)
    tl.store(target + HALF, second, mask)


@triton.jit(do_not_specialize=["rows"])
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    axis = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    exists = (row < rows) & (axis < SIZE)
    gate = tl.load(gate_up + row * 2 * SIZE + axis, exists, 0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * SIZE + SIZE + axis, exists, 0).to(tl.float32)
    tl.store(out + row * SIZE + axis, gate * tl.sigmoid(gate) * up, exists)


KERNELS = Kernels(_Norm, _Rotary, _silu_gate)
