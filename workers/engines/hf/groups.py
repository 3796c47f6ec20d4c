"""The chunks of a step that attend in one call, and the two ways in which they do."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from corral.workers.engines.hf.sequence import Chunk

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")

# Up to here, reading the cache once for each token is cheaper than copying it once for all.
_FEW_TOKENS = 4


class Group:
    """Chunks of one length, padded to the longest sequence. It copies their keys and values."""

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
        """From and to [tokens, heads, size]."""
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
        """[chunks, 1, tokens of each, span]."""
        if window not in self._masks:
            positions = torch.from_numpy(self.positions).to(like.device)[:, None, :, None]
            columns = torch.arange(self._slots.shape[1], device=like.device)
            hidden = columns > positions
            if window:
                hidden |= columns <= positions - window
            self._masks[window] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._masks[window]


class InPlaceGroup(Group):
    """Reads the cache where it lies: on a CPU, a copy takes longer than the attention itself.

    The scores are a product sampled at each head's own keys, and the output is a weighted bag of
    its values. Torch has a kernel for each.
    """

    def __init__(self, chunks: list[Chunk], block_size: int, device: torch.device) -> None:
        super().__init__(chunks, block_size, device)
        self._plans: dict[tuple[int, int, int | None], tuple[Tensor, Tensor, Tensor]] = {}

    def attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None,
        scale: float,
        softcap: float | None,
    ) -> Tensor:
        if softcap or query.dtype != torch.float32:
            return super().attend(query, keys, values, window, scale, softcap)
        tokens, heads, size = query.shape
        if (shape := (heads, keys.shape[1], window)) not in self._plans:
            self._plans[shape] = self._plan(heads, keys, window)
        mask, rows, starts = self._plans[shape]
        scores = torch.sparse.sampled_addmm(
            mask, query.reshape(-1, size), keys.view(-1, size).T, alpha=scale
        )
        weights = scores.values().view(tokens * heads, -1).softmax(-1).view(-1)
        bags = torch.embedding_bag(values.flatten(0, 1), rows, starts, False, 0, False, weights)
        return bags[0].view(tokens, heads, -1)

    def _plan(self, heads: int, keys: Tensor, window: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """For each token and head: its mask, its rows of the flat cache, and where they start."""
        slots, key_heads = keys.shape[:2]
        (chunks, each), span = self.positions.shape, self._slots.shape[1]
        shape = chunks, each, heads, span
        key_head = torch.arange(heads) // (heads // key_heads)
        rows = (self._slots[:, None, None] * key_heads + key_head[:, None]).expand(shape).flatten()
        bounds = torch.arange(0, len(rows) + 1, span)
        hidden = self._mask(window, keys).transpose(1, 2).expand(shape).flatten()
        size = len(bounds) - 1, slots * key_heads
        # Its columns are in the sequence's order, not sorted, which this product does not need.
        mask = torch.sparse_csr_tensor(bounds, rows, hidden, size, check_invariants=False)
        return mask, rows, bounds[:-1]


def grouped(chunks: list[Chunk], block_size: int, device: torch.device) -> Iterator[Group]:
    """A group is padded to its longest sequence, so sequences of unlike length stay apart."""
    kind, few = (InPlaceGroup, _FEW_TOKENS) if device.type == "cpu" else (Group, 1)
    alike: list[Chunk] = []
    for chunk in sorted(chunks, key=lambda chunk: (len(chunk), -chunk.end)):
        if len(chunk) > few:
            yield Group([chunk], block_size, device)
        elif alike and (
            len(chunk) != len(alike[0]) or alike[0].end - chunk.end > max(chunk.end // 2, 64)
        ):
            yield kind(alike, block_size, device)
            alike = [chunk]
        else:
            alike.append(chunk)
    if alike:
        yield kind(alike, block_size, device)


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
