"""Attention for a GPU: cuts a step into tiles, and launches kernels that read pages in place."""

import functools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from corral.workers.engines.device import Card
from corral.workers.engines.hf.attention import triton_kernels as kernels
from corral.workers.engines.hf.attention.interface import (
    Attend,
    AttentionLayer,
    KVCache,
    cut_into_tiles,
    visible_positions,
)
from corral.workers.engines.hf.scheduling.plan import StepPlan, pad
from corral.workers.engines.hf.vision.prompt import Ints

# A chunk of up to this many tokens, such as one with a draft, is bound by reading its keys.
_FEW_TOKENS = 16
# The least that a product takes along each axis.
_LEAST = 16
# From this many rows, Hopper multiplies with other instructions, which need not round alike.
_LEAST_FIXED_ROWS = 64
_PROGRAMS_FOR_EACH_PROCESSOR = 8


class TritonBackend:
    """Takes long chunks in large tiles, and short ones in small tiles that programs may share.

    A padded plan's launches depend on its size alone, so that a graph can replay them.
    """

    def __init__(
        self, layers: list[AttentionLayer], cache: KVCache, card: Card, *, is_invariant: bool
    ) -> None:
        self._card = card
        self._is_invariant = is_invariant
        short, long = [], []
        for layer, (keys, values) in zip(layers, cache.layers, strict=True):
            group = layer.heads // keys.shape[1]
            short.append(_LEAST // group)
            # float32 multiplies without tensor cores, in registers that hold only a small tile.
            most_rows = 32 if keys.dtype == torch.float32 else 128
            long.append(min(2**15 // _row_bytes(keys, values), most_rows) // group)
        self._short_tokens = max(min(short, default=1), 1)
        self._long_tokens = max(min(long, default=1), 1)

    def index(self, plan: StepPlan) -> dict[str, Ints]:
        is_short = plan.counts <= _FEW_TOKENS
        short = cut_into_tiles(plan, np.flatnonzero(is_short), self._short_tokens)
        long = cut_into_tiles(plan, np.flatnonzero(~is_short), self._long_tokens)
        if plan.is_padded:
            short = pad(short, len(plan))
        if plan.is_padded and len(plan) > _FEW_TOKENS:
            # Each long chunk may end in a tile that is not full.
            long = pad(long, len(plan) // self._long_tokens + len(plan) // _FEW_TOKENS)
        return {
            **visible_positions(plan),
            "short_tiles": short,
            "long_tiles": long,
            "block_tables": plan.block_tables,
        }

    def prepare(self, plan: StepPlan, uploaded: Mapping[str, Tensor]) -> Attend:
        return functools.partial(self._attend, uploaded, plan.block_size)

    def _attend(
        self,
        uploaded: Mapping[str, Tensor],
        block_size: int,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        layer: AttentionLayer,
    ) -> Tensor:
        query = query.contiguous()
        out = query.new_empty(*query.shape[:2], values.shape[2])
        key_heads = keys.shape[1]
        group = layer.heads // key_heads
        row_bytes = _row_bytes(keys, values)
        last_visible = uploaded["last_visible_in_window" if layer.window else "last_visible"]

        def launch(tiles: Tensor, tokens: int, ways: int) -> None:
            pairs = tokens * group
            rows = max(next_power_of_2(pairs), _LEAST)
            if self._is_invariant and query.dtype != torch.float32:
                rows = max(rows, _LEAST_FIXED_ROWS)
            parts = None
            if ways > 1:
                width = _width(values) + kernels.STATISTICS.value
                lanes = kernels.LANES.value if self._is_invariant else ways
                shape = len(tiles), key_heads, lanes, pairs, width
                parts = query.new_empty(shape, dtype=torch.float32)
            common = {
                "WINDOW": layer.window or 0,
                "KEY_HEADS": key_heads,
                "GROUP": group,
                "VALUE_SIZE": values.shape[2],
                "VALUE_WIDTH": _width(values),
                "PAIRS": pairs,
                "KEYS": max(min(2**14 // row_bytes, 64), _LEAST),
                "FIXED": self._is_invariant,
                # A fused multiplication and addition rounds once, and each kernel fuses others.
                "enable_fp_fusion": not self._is_invariant,
            }
            kernels.attend[len(tiles), key_heads, ways](
                query,
                keys,
                values,
                layer.sinks,
                out,
                parts,
                tiles,
                uploaded["block_tables"],
                uploaded["positions"],
                last_visible,
                ways,
                SCALE=float(layer.scale),
                SOFTCAP=float(layer.softcap or 0),
                BLOCK_SIZE=block_size,
                KEY_SIZE=keys.shape[2],
                KEY_WIDTH=_width(keys),
                ROWS=rows,
                num_warps=8 if rows * _width(values) >= 2**14 else 4,
                num_stages=3 if self._card.has_large_shared_memory else 2,
                **common,
            )
            if parts is not None:
                kernels.merge_lanes[len(tiles), key_heads](
                    layer.sinks,
                    out,
                    parts,
                    tiles,
                    uploaded["positions"],
                    last_visible,
                    ways,
                    ROWS=next_power_of_2(pairs),
                    **common,
                )

        long, short = uploaded["long_tiles"], uploaded["short_tiles"]
        if len(long):
            launch(long, self._long_tokens, ways=1)
        if len(short):
            launch(short, self._short_tokens, self._ways(len(short) * key_heads))
        return out

    def _ways(self, programs: int) -> int:
        """Return how many programs should share a tile. A few sequences would leave a GPU idle."""
        wanted = self._card.processors * _PROGRAMS_FOR_EACH_PROCESSOR
        return max(min(wanted // programs, int(kernels.LANES.value)), 1)


def _width(cache: Tensor) -> int:
    return max(int(next_power_of_2(cache.shape[2])), _LEAST)


def _row_bytes(keys: Tensor, values: Tensor) -> int:
    """Return the bytes of one head in a tile. Tiles have as many rows as shared memory holds."""
    return max(_width(keys), _width(values)) * keys.element_size()
