"""Makes a decoder's bits independent of its batch.

cuBLAS and torch choose the order of a sum by the shape of the whole tensor. Here the products and
sums that layers ask for go to kernels that have one order.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from corral.workers.engines.device import describe_card
from corral.workers.engines.hf.models import matmul
from corral.workers.engines.hf.runner.batch import Decoder, ForwardBatch


def in_fixed_order(decoder: Decoder) -> Decoder:
    def decode(batch: ForwardBatch) -> Tensor:
        with _FixedOrder():
            return decoder(batch)

    return decode


def compile_for_adapters(dtype: torch.dtype, device: torch.device) -> None:
    """Compile the one kernel that only a step with an adapter runs."""
    matrix = torch.zeros(2, 2, dtype=dtype, device=device)
    _mm(matrix, matrix)


class _FixedOrder(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **kwargs or {})


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return matmul.linear(input, weight, bias, describe_card(input.device))


def _addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return _linear(left, right.T).add_(bias)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    # With more axes it is no weight, but a rotary embedding's outer product, which sums nothing.
    return _linear(left, right.T) if right.ndim == 2 else left @ right


def _mm(left: Tensor, right: Tensor) -> Tensor:
    return matmul.product(left, right, describe_card(left.device))


def _sum(input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor:
    if not (isinstance(dim, int) and input.is_floating_point()):
        return torch.sum(input, dim, keepdim, **options)
    total = _sum_in_float32(input, dim, keepdim)
    return total.to(options.get("dtype") or input.dtype)


def _mean(input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor:
    if not isinstance(dim, int):
        return torch.mean(input, dim, keepdim, **options)
    mean = _sum_in_float32(input, dim, keepdim) / input.shape[dim]
    return mean.to(options.get("dtype") or input.dtype)


def _sum_in_float32(input: Tensor, dim: int, keepdim: bool) -> Tensor:
    if dim in (-1, input.ndim - 1):
        total = matmul.row_sums(input)
    else:  # A short axis, such as a token's experts.
        total = functools.reduce(torch.add, input.float().unbind(dim))
    return total.unsqueeze(dim) if keepdim else total


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    torch.nn.functional.linear: _linear,
    torch.addmm: _addmm,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    torch.sum: _sum,
    Tensor.sum: _sum,
    torch.mean: _mean,
    Tensor.mean: _mean,
    # Adapters use these two, with shapes that are not known at load.
    torch.mm: _mm,
    Tensor.addmm_: lambda out, left, right: out.add_(_mm(left, right)),
}
