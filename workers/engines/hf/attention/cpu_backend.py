"""Attention for a CPU, which reads the KV cache in place."""

import warnings

import torch
from torch import Tensor

from corral.workers.engines.hf.attention.torch_backend import Group
from corral.workers.engines.hf.scheduling.sequence import Chunk

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class InPlaceGroup(Group):
    """A group that reads the cache in place: on a CPU, a copy takes longer than the attention.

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
        """Return each token and head's mask, its rows of the flat cache, and where they start."""
        slots, key_heads = keys.shape[:2]
        span = self._slots.shape[1]
        key_head = torch.arange(heads) // (heads // key_heads)
        rows = (self._slots[self._owners, None] * key_heads + key_head[:, None]).flatten()
        bounds = torch.arange(0, len(rows) + 1, span)
        hidden = self._mask(window, keys)[:, None].expand(-1, heads, -1).flatten()
        size = len(bounds) - 1, slots * key_heads
        # Its columns are in the sequence's order, not sorted, which this product does not need.
        mask = torch.sparse_csr_tensor(bounds, rows, hidden, size, check_invariants=False)
        return mask, rows, bounds[:-1]
