"""Attention over a block cache, for one step's tokens packed into a single row."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from corral.protocol.wire import Adapter
from corral.workers.engines.hf.attention.cpu_backend import InPlaceGroup
from corral.workers.engines.hf.attention.torch_backend import Group
from corral.workers.engines.hf.lora.products import LoraBatch
from corral.workers.engines.hf.models.recurrence import RecurrentBatch, StateCache
from corral.workers.engines.hf.scheduling.sequence import Chunk
from corral.workers.engines.hf.vision.prompt import Ints, join_positions
from corral.workers.engines.hf.vision.rows import ImageRows

IMPLEMENTATION = "corral_paged"

# Up to here, reading the cache once for each token is cheaper than copying it once for all.
_FEW_TOKENS_ON_CPU = 4
# On a GPU, padding such short chunks to one length is cheaper than a call for each.
_FEW_TOKENS = 16
# Sequences may share a long prefix, so a group's copy of their keys could outgrow the whole cache.
_MOST_KEYS_IN_GROUP = 2**16

# Arguments of transformers' attention functions that cannot change the result here.
_HARMLESS_ARGUMENTS = {"cache_position", "position_ids"}


class UnknownAttention(Exception):
    """A layer asks for something that this attention would leave out, such as sinks."""


class KVCache:
    """Holds each layer's keys and values by slot.

    A token's slot is its block's number times the block size, plus its place in the block.
    """

    def __init__(self, blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self._slots = blocks * block_size
        self._layers: list[tuple[Tensor, Tensor]] = []

    @property
    def bytes_per_token(self) -> int:
        return sum(tensor[0].nbytes for layer in self._layers for tensor in layer)

    def largest_copy_bytes(self, tokens: int) -> int:
        """Return the most that a group copies of one layer, with this many tokens in a batch."""
        layers = (key[0].nbytes + value[0].nbytes for key, value in self._layers)
        return min(tokens, _MOST_KEYS_IN_GROUP) * max(layers, default=0)

    def resized(self, blocks: int, block_size: int) -> "KVCache":
        """Allocate a cache for the same layers, with this many blocks."""
        cache = KVCache(blocks, block_size)
        for key, value in self._layers:
            cache._add_layer(key, value)
        return cache

    def store(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Write new keys and values to their slots, and return the layer's whole cache."""
        if layer == len(self._layers):
            self._add_layer(key, value)
        keys, values = self._layers[layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)

    def _add_layer(self, key: Tensor, value: Tensor) -> None:
        # Shaped by what the model hands over, so no config has to be understood.
        keys = key.new_empty(self._slots, *key.shape[1:])
        self._layers.append((keys, value.new_empty(self._slots, *value.shape[1:])))


class Batch:
    """One step's tokens, with each one's place in the packed row, its sequence and the cache."""

    def __init__(
        self, chunks: list[Chunk], cache: KVCache, states: StateCache, device: torch.device
    ) -> None:
        self._cache, self._states = cache, states
        self._groups = list(_grouped(chunks, cache.block_size, device))
        self.windows: list[int | None] = []
        """The sliding window of each layer that has attended so far."""
        self.lora: LoraBatch | None = None

        token_ids: list[int] = []
        self._first_rows = {}
        for chunk in (chunk for group in self._groups for chunk in group.chunks):
            self._first_rows[chunk] = len(token_ids)
            token_ids += chunk.token_ids
        self.logit_rows = [
            self._first_rows[chunk] + at - chunk.start
            for chunk in chunks
            for at in chunk.logit_positions
        ]
        self.token_ids = torch.tensor([token_ids], device=device)
        self.positions = torch.from_numpy(self._positions()).to(device)
        """[1, tokens], or [axes, 1, tokens] where images have positions along several axes."""
        self.images = ImageRows(
            (chunk.sequence.images, chunk.start, chunk.end, row)
            for chunk, row in self._first_rows.items()
            if chunk.sequence.images
        )
        new_slots = np.concatenate([group.new_slots for group in self._groups])
        self._new_slots = torch.from_numpy(new_slots).to(device)

    def _positions(self) -> Ints:
        chunks = self._first_rows
        if any(chunk.sequence.images for chunk in chunks):
            return join_positions([c.sequence.images.positions(c.start, c.end) for c in chunks])
        return join_positions([group.positions[None] for group in self._groups])

    @property
    def adapter_rows(self) -> Iterator[tuple[Adapter | None, range]]:
        """Each chunk's adapter and rows."""
        for chunk, first in self._first_rows.items():
            yield chunk.sequence.submit.adapter, range(first, first + len(chunk))

    @functools.cached_property
    def recurrent(self) -> RecurrentBatch:
        return RecurrentBatch(self._first_rows, self._states, self.token_ids.device)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scale: float,
        softcap: float | None = None,
    ) -> Tensor:
        """Cache the next layer's keys and values, and return its attention output."""
        keys, values = self._cache.store(len(self.windows), self._new_slots, key, value)
        self.windows.append(window)
        if len(self._groups) == 1:
            return self._groups[0].attend(query, keys, values, window, scale, softcap)
        queries = query.split([len(group.positions) for group in self._groups])
        return torch.cat(
            [
                group.attend(part, keys, values, window, scale, softcap)
                for group, part in zip(self._groups, queries, strict=True)
            ]
        )


def _grouped(chunks: list[Chunk], block_size: int, device: torch.device) -> Iterator[Group]:
    """Yield the chunks in groups that can attend in one call.

    A group is padded to its longest sequence, so sequences of unlike length stay apart.
    """
    kind, few = (InPlaceGroup, _FEW_TOKENS_ON_CPU) if device.type == "cpu" else (Group, _FEW_TOKENS)
    alike: list[Chunk] = []
    for chunk in sorted(chunks, key=lambda chunk: -chunk.end):
        if len(chunk) > few:
            yield Group([chunk], block_size, device)
        elif alike and (
            alike[0].end - chunk.end > max(chunk.end // 2, 64)
            or alike[0].end * (len(alike) + 1) > _MOST_KEYS_IN_GROUP
        ):
            yield kind(alike, block_size, device)
            alike = [chunk]
        else:
            alike.append(chunk)
    if alike:
        yield kind(alike, block_size, device)


def _paged_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    corral_batch: Batch,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Compute one layer's attention. transformers calls this with [1, heads, tokens, size]."""
    for name, argument in (others | {"attention_mask": attention_mask}).items():
        if isinstance(argument, Tensor) and name not in _HARMLESS_ARGUMENTS:
            raise UnknownAttention(f"its attention also takes {name}")
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = scaling or query.shape[-1] ** -0.5
    output = corral_batch.attend(query, key, value, sliding_window, scale, softcap)
    return output.contiguous()[None], None


AttentionInterface.register(IMPLEMENTATION, _paged_attention)
