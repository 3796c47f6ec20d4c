"""Paged attention in Triton, for prompts, drafts and single tokens alike.

A tile is a few neighbouring tokens of one sequence. A program takes one tile and one key head, with
a row for each pair of a token and a query head that shares this key head.

A sequence's keys are cut into segments, which are dealt out to lanes in turn. Each lane keeps a
running softmax, and the lanes are merged from the first to the last. So one program can take all
lanes, or several can share them and leave the merging to `merge_lanes`, with the same result.

With `FIXED`, segments lie at fixed positions. A token's sums then have one order, whatever its tile
and its batch. Otherwise there is one segment for each program, which is quicker.
"""

import triton
import triton.language as tl

from corral.workers.engines.hf.triton_dot import dot

SEGMENT = tl.constexpr(256)
LANES = tl.constexpr(32)
"""With `FIXED`, the keys in a segment, and the most lanes."""
STATISTICS = tl.constexpr(4)
"""After a lane's values: its highest score, its total weight, and room to keep the alignment."""

# Scores are in base 2, for which the hardware has an exponential.
_LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a row which has seen no key yet subtracts no infinity from another.
_LOWEST = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["ways"])
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    ways: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FIXED: tl.constexpr,
) -> None:
    """Attend for a tile. Write to `out`, or if `ways` programs share the tile, to `parts`.

    A width is a size padded to a power of two, and `ROWS` is `PAIRS` so padded.
    """
    tile = tiles + 3 * tl.program_id(0)
    count = tl.load(tile + 1)
    if count == 0:
        return
    key_head = tl.program_id(1)
    pairs = tl.arange(0, ROWS)[:, None]
    is_real = pairs // GROUP < count
    tokens = tl.load(tile) + tl.minimum(pairs // GROUP, count - 1)
    heads = key_head * GROUP + pairs % GROUP
    rows = tokens * KEY_HEADS * GROUP + heads
    table = block_tables + tl.load(tile + 2)

    key_axis = tl.arange(0, KEY_WIDTH)[None, :]
    value_axis = tl.arange(0, VALUE_WIDTH)[None, :]
    query = tl.load(queries + rows * KEY_SIZE + key_axis, key_axis < KEY_SIZE, 0)
    first, last = _visible(positions, last_visible, tokens, WINDOW)
    begin, end, length, lanes = _segments(first, last, ways, KEYS, FIXED)
    origin = 0 if FIXED else begin
    ones = tl.full((KEYS, 16), 1, query.dtype)

    top, total, output = _blank(ROWS, VALUE_WIDTH)
    for lane in range(tl.program_id(2), lanes, ways):
        lane_top, lane_total, lane_output = _blank(ROWS, VALUE_WIDTH)
        totals = tl.zeros((ROWS, 16), tl.float32)
        for segment in range(origin + lane * length, end, lanes * length):
            for start in range(tl.maximum(segment, begin), tl.minimum(segment + length, end), KEYS):
                places = start + tl.arange(0, KEYS)
                # A mask on the scores would not hide a NaN in a slot that nobody has written.
                is_written = (places < end)[:, None]
                blocks = tl.load(table + places // BLOCK_SIZE, places < end, 0)
                slots = (blocks * BLOCK_SIZE + places % BLOCK_SIZE)[:, None] * KEY_HEADS + key_head
                has_key = is_written & (key_axis < KEY_SIZE)
                has_value = is_written & (value_axis < VALUE_SIZE)
                key = tl.load(keys + slots * KEY_SIZE + key_axis, has_key, 0)
                value = tl.load(values + slots * VALUE_SIZE + value_axis, has_value, 0)

                scores = dot(query, tl.trans(key))
                if SOFTCAP > 0:
                    tanh = 2 * tl.sigmoid(scores * (2 * SCALE / SOFTCAP)) - 1
                    scores = tanh * (SOFTCAP * _LOG2_E)
                else:
                    scores *= SCALE * _LOG2_E
                is_visible = places[None, :] <= last
                if WINDOW:
                    is_visible &= places[None, :] >= first
                scores = tl.where(is_visible, scores, float("-inf"))

                new_top = tl.maximum(lane_top, tl.max(scores, 1, keep_dims=True))
                weights = tl.exp2(scores - new_top).to(value.dtype)
                fade = tl.exp2(lane_top - new_top)
                # A product with ones, because the order of tl.sum depends on the tile's shape.
                totals = dot(weights, ones, totals * fade)
                lane_output = dot(weights, value, lane_output * fade)
                lane_top = new_top
        lane_total = tl.max(totals, 1, keep_dims=True)

        if parts is not None:
            part = _part(parts, lane, LANES if FIXED else ways, pairs, PAIRS, VALUE_WIDTH)
            tl.store(part + value_axis, lane_output, is_real)
            tl.store(part + VALUE_WIDTH, lane_top, is_real)
            tl.store(part + VALUE_WIDTH + 1, lane_total, is_real)
        elif FIXED:
            top, total, output = _merge(top, total, output, lane_top, lane_total, lane_output)
        else:
            top, total, output = lane_top, lane_total, lane_output

    if parts is None:
        output = _normalize(top, total, output, sinks, heads)
        tl.store(out + rows * VALUE_SIZE + value_axis, output, is_real & (value_axis < VALUE_SIZE))


@triton.jit(do_not_specialize=["ways"])
def merge_lanes(
    sinks: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    tiles: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    ways: tl.tensor,
    WINDOW: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FIXED: tl.constexpr,
) -> None:
    """Write a tile's output from the parts that `attend` has left."""
    tile = tiles + 3 * tl.program_id(0)
    count = tl.load(tile + 1)
    if count == 0:
        return
    pairs = tl.arange(0, ROWS)[:, None]
    is_real = pairs // GROUP < count
    tokens = tl.load(tile) + tl.minimum(pairs // GROUP, count - 1)
    heads = tl.program_id(1) * GROUP + pairs % GROUP
    value_axis = tl.arange(0, VALUE_WIDTH)[None, :]
    first, last = _visible(positions, last_visible, tokens, WINDOW)
    lanes = _segments(first, last, ways, KEYS, FIXED)[3]

    top, total, output = _blank(ROWS, VALUE_WIDTH)
    for lane in tl.range(lanes, loop_unroll_factor=4):
        part = _part(parts, lane, LANES if FIXED else ways, pairs, PAIRS, VALUE_WIDTH)
        lane_output = tl.load(part + value_axis, is_real, 0)
        lane_top = tl.load(part + VALUE_WIDTH, is_real, 0)
        lane_total = tl.load(part + VALUE_WIDTH + 1, is_real, 1)
        top, total, output = _merge(top, total, output, lane_top, lane_total, lane_output)

    output = _normalize(top, total, output, sinks, heads)
    rows = tokens * KEY_HEADS * GROUP + heads
    tl.store(out + rows * VALUE_SIZE + value_axis, output, is_real & (value_axis < VALUE_SIZE))


@triton.jit
def _visible(
    positions: tl.tensor, last_visible: tl.tensor, tokens: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    """Return the first and the last position that each of the tokens sees."""
    last = tl.load(last_visible + tokens).to(tl.int32)
    first = tl.zeros_like(last)
    if WINDOW:
        first = tl.maximum(tl.load(positions + tokens).to(tl.int32) - WINDOW + 1, 0)
    return first, last


@triton.jit
def _segments(
    first: tl.tensor, last: tl.tensor, ways: tl.tensor, KEYS: tl.constexpr, FIXED: tl.constexpr
) -> tl.tensor:
    """Return where a tile's keys begin and end, the length of a segment, and the lanes in use."""
    begin = tl.min(first) // KEYS * KEYS
    end = tl.max(last) + 1
    covered = end if FIXED else end - begin
    length = SEGMENT if FIXED else tl.cdiv(covered, ways * KEYS) * KEYS
    return begin, end, length, tl.minimum(tl.cdiv(covered, length), LANES)


@triton.jit
def _part(
    parts: tl.tensor,
    lane: tl.tensor,
    most_lanes: tl.tensor,
    pairs: tl.tensor,
    PAIRS: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return where a lane's rows start, in [tiles, key heads, lanes, pairs, a row]."""
    program = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    return parts + ((program * most_lanes + lane) * PAIRS + pairs) * (VALUE_WIDTH + STATISTICS)


@triton.jit
def _blank(ROWS: tl.constexpr, VALUE_WIDTH: tl.constexpr) -> tl.tensor:
    """Return a running softmax over no keys: its highest score, total weight and weighted sum."""
    top = tl.full((ROWS, 1), _LOWEST, tl.float32)
    return top, tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, VALUE_WIDTH), tl.float32)


@triton.jit
def _merge(
    top: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    other_top: tl.tensor,
    other_total: tl.tensor,
    other_output: tl.tensor,
) -> tl.tensor:
    """Join two running softmaxes. One that has seen no key changes no bit of the other."""
    new_top = tl.maximum(top, other_top)
    own = tl.exp2(top - new_top)
    other = tl.exp2(other_top - new_top)
    return new_top, total * own + other_total * other, output * own + other_output * other


@triton.jit
def _normalize(
    top: tl.tensor, total: tl.tensor, output: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    if sinks is not None:
        sink = tl.load(sinks + heads).to(tl.float32) * _LOG2_E
        top, total, output = _merge(top, total, output, sink, 1.0, 0.0)
    return output / total
