"""Attention for a group of a step's chunks, in one call."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from corral.workers.engines.hf.sequence import Chunk


class Group:
    """Chunks of one length that attend in one call, padded to the longest sequence.

    It copies their keys and values out of the cache.
    """

    def __init__(self, chunks: list[Chunk], block_size: int, device: torch.device) -> None:
        self.chunks = chunks
        self.tokens = sum(map(len, chunks))
        ends = np.array([[chunk.end] for chunk in chunks])
        span = int(ends.max())
        table = np.zeros((len(chunks), -(-span // block_size)), dtype=np.int64)
        for row, chunk in zip(table, chunks, strict=True):
            blocks = chunk.sequence.blocks[: len(row)]
            row[: len(blocks)] = blocks
        slots = (table[:, :, None] * block_size + np.arange(block_size)).reshape(len(chunks), -1)
        # Padding repeats the row's first slot. A mask cannot hide a NaN in an unwritten one.
        slots = np.where(np.arange(span) < ends, slots[:, :span], slots[:, :1])
        self.positions = ends - np.arange(len(chunks[0]), 0, -1)
        self.new_slots = np.take_along_axis(slots, self.positions, axis=1)
        self._slots = torch.from_numpy(slots).to(device)
        self._masks: dict[int | None, Tensor] = {}

    def attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None,
        scale: float,
        softcap: float | None,
    ) -> Tensor:
        """Return the attention output. Both it and `query` are [tokens, heads, size]."""
        key, value = self._gather(keys), self._gather(values)
        mask, (chunks, each) = self._mask(window, query), self.positions.shape
        # Query heads that share a key head are folded into another axis, so no key is copied.
        query = query.unflatten(1, (key.shape[1], -1))
        if each == 1:
            return _attention(query, key, value, mask, scale, softcap).flatten(1, 2)
        outputs = [
            _attention(
                query[at * each : (at + 1) * each].permute(2, 1, 0, 3),
                key[at].expand(query.shape[2], -1, -1, -1),
                value[at].expand(query.shape[2], -1, -1, -1),
                mask[at : at + 1],
                scale,
                softcap,
            ).permute(2, 1, 0, 3)
            for at in range(chunks)
        ]
        return torch.cat(outputs).flatten(1, 2)

    def _gather(self, cache: Tensor) -> Tensor:
        rows = cache.index_select(0, self._slots.view(-1))
        return rows.view(*self._slots.shape, *cache.shape[1:]).transpose(1, 2)

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        """Return the additive causal mask, as [chunks, 1, tokens of each, span]."""
        if window not in self._masks:
            positions = torch.from_numpy(self.positions).to(like.device)[:, None, :, None]
            columns = torch.arange(self._slots.shape[1], device=like.device)
            hidden = columns > positions
            if window:
                hidden |= columns <= positions - window
            self._masks[window] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._masks[window]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float | None,
) -> Tensor:
    if softcap is None:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)
    scores = query @ key.mT * scale
    scores = torch.tanh(scores / softcap) * softcap + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
