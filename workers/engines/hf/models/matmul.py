"""Matrix products and sums in Triton, in which a row's bits do not depend on the other rows.

No sum is split among programs, and all tiles go along the depth in the same strides.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from corral.workers.engines.device import Card
from corral.workers.engines.hf.triton_dot import dot

_DEPTH_BYTES = 128


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, card: Card) -> Tensor:
    """Return what torch's `linear` does. Each shape of weight may compile kernels of its own."""
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    tile = _tile(len(rows), weight, card)
    return _launch(_linear, rows, weight, bias, tile).view(*inputs.shape[:-1], len(weight))


def product(left: Tensor, right: Tensor, card: Card) -> Tensor:
    """Return the product of two small matrices, with one kernel for all shapes."""
    return _launch(_any_linear, left.contiguous(), right.T, None, _tile(1, right, card))


def expert_linear(
    inputs: Tensor,
    weights: Tensor,
    biases: Tensor | None,
    order: Tensor,
    bounds: Tensor,
    card: Card,
) -> Tensor:
    """Return a row for each pair of a token and one of its experts.

    `weights` is [experts, outputs, inputs], and `inputs` has a row for each token or for each pair.
    Expert n has the pairs `order[bounds[n] : bounds[n + 1]]`.
    """
    experts, columns, depth = weights.shape
    pairs = len(order)
    out = inputs.new_empty(pairs, columns)
    tile = _tile(pairs // experts, weights, card)
    # The host does not know the bounds, so this is the most that they can need.
    row_tiles = min(pairs // tile["ROWS"] + experts, pairs)
    _expert_linear[row_tiles, triton.cdiv(columns, tile["COLUMNS"])](
        inputs.contiguous(),
        weights,
        biases,
        out,
        order,
        bounds,
        columns,
        depth,
        *weights.stride(),
        PAIRS_FOR_INPUT=pairs // len(inputs),
        EXPERTS=experts,
        EXPERTS_WIDTH=triton.next_power_of_2(experts),
        **tile,
    )
    return out


def row_sums(inputs: Tensor) -> Tensor:
    """Return the sums along the last axis, in float32."""
    size = inputs.shape[-1]
    out = inputs.new_empty(inputs.shape[:-1], dtype=torch.float32)
    width = min(triton.next_power_of_2(size), 1024)
    each = 1024 // width
    grid = (triton.cdiv(out.numel(), each),)
    _row_sums[grid](inputs.contiguous(), out, out.numel(), SIZE=size, WIDTH=width, ROWS=each)
    return out


def _tile(rows: int, weight: Tensor, card: Card) -> dict[str, int]:
    """Return a tile's shape and its launch settings.

    None has under 64 rows, with which Hopper would multiply by other instructions.
    """
    if rows <= 64:  # Bound by reading the weights, so many narrow tiles read far ahead.
        shape = 64, 32, 4, 7
    elif rows <= 256 or weight.dtype == torch.float32:
        shape = 64, 128, 4, 4
    elif card.has_large_shared_memory:
        shape = 128, 256, 8, 3
    else:
        shape = 128, 128, 8, 3
    names = "ROWS", "COLUMNS", "num_warps", "num_stages"
    return dict(zip(names, shape, strict=True), DEPTH=_DEPTH_BYTES // weight.element_size())


def _launch(
    kernel: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, tile: dict[str, int]
) -> Tensor:
    rows, depth = inputs.shape
    columns = len(weight)
    out = inputs.new_empty(rows, columns)
    grid = triton.cdiv(rows, tile["ROWS"]), triton.cdiv(columns, tile["COLUMNS"])
    kernel[grid](inputs, weight, bias, out, rows, columns, depth, *weight.stride(), **tile)
    return out


def _linear_kernel(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    column_stride: tl.tensor,
    depth_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Programs that run together take a square of the output, whose inputs stay in the L2 cache.
    down, across = tl.num_programs(0), tl.num_programs(1)
    number = tl.program_id(1) * down + tl.program_id(0)
    row_tile, column_tile = tl.swizzle2d(number // across, number % across, down, across, 8)
    own_rows = (row_tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    own_columns = (column_tile * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    has_row, has_column = own_rows < rows, own_columns < columns

    left = inputs + own_rows * depth
    right = weight + own_columns * column_stride
    total = _multiply(left, has_row, right, has_column, depth, depth_stride, DEPTH)
    if bias is not None:
        total += tl.load(bias + own_columns, has_column, 0).to(tl.float32)
    tl.store(out + own_rows * columns + own_columns, total, has_row & has_column)


_linear = triton.jit(_linear_kernel, do_not_specialize=["rows"])
_any_linear = triton.jit(
    _linear_kernel,
    do_not_specialize=["rows", "columns", "depth", "column_stride", "depth_stride"],
    do_not_specialize_on_alignment=["inputs", "weight"],
)


@triton.jit
def _expert_linear(
    inputs: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    expert_stride: tl.tensor,
    column_stride: tl.tensor,
    depth_stride: tl.tensor,
    PAIRS_FOR_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # The experts' tiles follow one another, and each program counts its way to its own.
    experts = tl.arange(0, EXPERTS_WIDTH)
    starts = tl.load(bounds + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(tl.load(bounds + experts + 1, experts < EXPERTS, 0) - starts, ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int64))
    if expert >= EXPERTS:
        return
    own_tile = tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0))
    places = tl.load(bounds + expert) + own_tile * ROWS + tl.arange(0, ROWS)[:, None]
    has_row = places < tl.load(bounds + expert + 1)
    pairs = tl.load(order + places, has_row, 0)
    own_columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    has_column = own_columns < columns

    left = inputs + pairs // PAIRS_FOR_INPUT * depth
    right = weights + expert * expert_stride + own_columns * column_stride
    total = _multiply(left, has_row, right, has_column, depth, depth_stride, DEPTH)
    if biases is not None:
        total += tl.load(biases + expert * columns + own_columns, has_column, 0).to(tl.float32)
    tl.store(out + pairs * columns + own_columns, total, has_row & has_column)


@triton.jit
def _multiply(
    left: tl.tensor,
    has_row: tl.tensor,
    right: tl.tensor,
    has_column: tl.tensor,
    depth: tl.tensor,
    right_stride: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Return the product of the rows that start at `left` and the columns at `right`."""
    steps = tl.arange(0, DEPTH)
    left += steps[None, :]
    right += steps[:, None] * right_stride
    total = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
    for start in range(0, depth, DEPTH):
        is_inside = steps < depth - start
        rows = tl.load(left, has_row & is_inside[None, :], 0)
        columns = tl.load(right, has_column & is_inside[:, None], 0)
        total = dot(rows, columns, total)
        left += DEPTH
        right += DEPTH * right_stride
    return total


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["inputs"])
def _row_sums(
    inputs: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    totals = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(0, SIZE, WIDTH):
        axis = start + tl.arange(0, WIDTH)[None, :]
        exists = (row[:, None] < rows) & (axis < SIZE)
        totals += tl.load(inputs + row[:, None] * SIZE + axis, exists, 0).to(tl.float32)
    tl.store(out + row, tl.sum(totals, 1), row < rows)
