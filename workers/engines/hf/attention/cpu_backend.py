"""Attention for a CPU, which reads the KV cache in place."""

import warnings

import torch
from torch import Tensor

from corral.workers.engines.hf.attention.interface import AttentionLayer
from corral.workers.engines.hf.attention.torch_backend import Group, TorchBackend
from corral.workers.engines.hf.scheduling.plan import StepPlan

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class InPlaceGroup(Group):
    """A group that reads the cache in place: on a CPU, a copy takes longer than the attention.

    The scores are a product sampled at each head's own keys, and the output is a weighted bag of
    its values. Torch has a kernel for each.
    """

    def __init__(self, plan: StepPlan, numbers: list[int], device: torch.device) -> None:
        super().__init__(plan, numbers, device)
        self._layouts: dict[tuple[int, int, int | None], tuple[Tensor, Tensor, Tensor]] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, layer: AttentionLayer) -> Tensor:
        if layer.softcap or layer.sinks is not None or query.dtype != torch.float32:
            return super().attend(query, keys, values, layer)
        tokens, heads, size = query.shape
        shape = heads, keys.shape[1], layer.window
        if shape not in self._layouts:
            self._layouts[shape] = self._layout(heads, keys, layer.window)
        mask, rows, starts = self._layouts[shape]
        scores = torch.sparse.sampled_addmm(
            mask, query.reshape(-1, size), keys.view(-1, size).T, alpha=layer.scale
        )
        weights = scores.values().view(tokens * heads, -1).softmax(-1).view(-1)
        bags = torch.embedding_bag(values.flatten(0, 1), rows, starts, False, 0, False, weights)
        return bags[0].view(tokens, heads, -1)

    def _layout(
        self, heads: int, keys: Tensor, window: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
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


class CpuBackend(TorchBackend):
    short_group = InPlaceGroup
    # Up to here, reading the cache once for each token is cheaper than copying it once for all.
    few_tokens = 4
