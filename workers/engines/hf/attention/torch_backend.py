"""Attention for a group of a step's chunks, in one call."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from corral.workers.engines.hf.scheduling.sequence import Chunk


class Group:
    """Chunks that attend in one call, padded to the longest chunk and the longest sequence.

    It copies their keys and values out of the cache.
    """

    def __init__(self, chunks: list[Chunk], block_size: int, device: torch.device) -> None:
        self.chunks = chunks
        ends, lengths = np.array([[[chunk.end], [len(chunk)]] for chunk in chunks]).swapaxes(0, 1)
        span = int(ends.max())
        table = np.zeros((len(chunks), -(-span // block_size)), dtype=np.int64)
        for row, chunk in zip(table, chunks, strict=True):
            blocks = chunk.sequence.blocks[: len(row)]
            row[: len(blocks)] = blocks
        slots = (table[:, :, None] * block_size + np.arange(block_size)).reshape(len(chunks), -1)
        # Padding repeats the row's first slot. A mask cannot hide a NaN in an unwritten one.
        slots = np.where(np.arange(span) < ends, slots[:, :span], slots[:, :1])
        self._slots = torch.from_numpy(slots).to(device)

        # For each token, its chunk and its position. A short chunk's padding repeats its last one.
        places = np.arange(lengths.max())
        self._owners, offsets = np.nonzero(places < lengths)
        self.positions = (ends - lengths)[self._owners, 0] + offsets
        self.new_slots = slots[self._owners, self.positions]
        padded = lengths.cumsum()[:, None] - lengths + np.minimum(places, lengths - 1)
        self._padded = torch.from_numpy(padded).to(device)
        self._unpadded = torch.from_numpy(np.flatnonzero(places < lengths)).to(device)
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
        key, value, mask = self._gather(keys), self._gather(values), self._mask(window, query)
        # Query heads that share a key head are folded into another axis, so no key is copied.
        query = torch.unflatten(query, 1, (key.shape[1], -1))
        chunks, each = self._padded.shape
        sharing = query.shape[2]
        if each == 1:
            return _attention(query, key, value, mask[:, None, None], scale, softcap).flatten(1, 2)
        if chunks == 1:
            key, value = (tensor.expand(sharing, -1, -1, -1) for tensor in (key, value))
            output = _attention(query.transpose(0, 2), key, value, mask[None, None], scale, softcap)
            return output.transpose(0, 2).flatten(1, 2)
        query = query[self._padded].transpose(1, 2).flatten(2, 3)
        mask = mask[self._padded].repeat_interleave(sharing, dim=1)[:, None]
        output = _attention(query, key, value, mask, scale, softcap)
        output = torch.unflatten(output, 2, (each, sharing)).transpose(1, 2).flatten(0, 1)
        return output[self._unpadded].flatten(1, 2)

    def _gather(self, cache: Tensor) -> Tensor:
        rows = cache.index_select(0, self._slots.view(-1))
        return rows.view(*self._slots.shape, *cache.shape[1:]).transpose(1, 2)

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        """Return the additive mask, as [tokens, span]."""
        if window not in self._masks:
            positions = torch.from_numpy(self.positions).to(like.device)[:, None]
            columns = torch.arange(self._slots.shape[1], device=like.device)
            hidden = columns > positions + self._ahead(window, like.device)
            if window:
                hidden |= columns <= positions - window
            self._masks[window] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._masks[window]

    def _ahead(self, window: int | None, device: torch.device) -> Tensor | int:
        """Return how many later tokens each one sees, as those of an image do in some models."""
        if not any(chunk.sequence.images for chunk in self.chunks):
            return 0
        counts = [
            chunk.sequence.images.ahead(chunk.start, chunk.end, is_sliding=bool(window))
            for chunk in self.chunks
        ]
        return torch.from_numpy(np.concatenate(counts)).to(device)[:, None]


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
