"""What fused layers run between their products on a CPU in float32, in few of torch's calls."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import silu

from corral.workers.engines.hf.models.fused import Kernels, head_counts
from corral.workers.engines.hf.runner.batch import ForwardBatch


class _Norm:
    """RMS norm in four operations: sqrt(mean(x²) + ε) is hypot(|x|, sqrt(nε)) / sqrt(n)."""

    def __init__(
        self, stock: Any, update_scale: float = 1, order: Tensor | slice = slice(None)
    ) -> None:
        size = len(stock.weight)
        self._update_scale = update_scale
        self._weight = stock.weight.detach()[order] * size**0.5
        self._least_length = torch.tensor((size * stock.variance_epsilon) ** 0.5)

    def __call__(self, hidden: Tensor, update: Tensor | None = None) -> Tensor:
        if update is not None:
            hidden.add_(update, alpha=self._update_scale)
        lengths = vector_norm(hidden, dim=-1, keepdim=True).hypot_(self._least_length)
        return hidden.div(lengths).mul_(self._weight)


class _Rotary:
    """Rotates with one product of complex numbers.

    The stock rotation pairs a head's halves. Here a pair lies side by side. Queries and keys are
    reordered alike, so no score changes.
    """

    order: Tensor | slice

    def __init__(self, attention: Any) -> None:
        size = attention.head_dim
        self._counts = head_counts(attention)
        self._rotated = self._counts[0] + self._counts[1]
        paired = torch.arange(size).view(2, -1).T.flatten()
        order = torch.arange(sum(self._counts) * size).view(-1, size)
        order[: self._rotated] = order[: self._rotated, paired]
        self.order = order.flatten()
        self._norms = []
        if hasattr(attention, "q_norm"):
            self._norms = [
                _Norm(each, order=paired) for each in (attention.q_norm, attention.k_norm)
            ]

    def __call__(
        self, heads: Tensor, angles: Tensor, batch: ForwardBatch, number: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = heads.split_with_sizes(self._counts, dim=1)
        for part, norm in zip((query, key), self._norms, strict=False):
            part.copy_(norm(part))
        heads.view(torch.complex64)[:, : self._rotated].mul_(angles)
        return query, *batch.store(number, key, value)


def _angles(cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[1] // 2
    return torch.complex(cos[:, None, :half], sin[:, None, :half])


def _silu_gate(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return silu(gate).mul_(up)


KERNELS = Kernels(_Norm, _Rotary, _silu_gate, _angles)
