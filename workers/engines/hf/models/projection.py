"""Stands in for linear layers, so that their weights can be joined and given to another kernel."""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TypeGuard

import torch
from torch import Tensor, nn

Kernel = Callable[[Tensor], Tensor]
MakeKernel = Callable[[Tensor, Tensor | None], Kernel]
"""Takes a weight and a bias."""


class Projection(nn.Module):
    """Replaces linear layers that share an input, with their outputs side by side in `order`.

    `order` moves an output only among those of its own layer.

    It keeps the originals until `pack` is called, so that a trial which fails has cost nothing. It
    has no `weight`, so the trial shows whether a model bypasses `forward`.
    """

    def __init__(self, *linears: nn.Linear, order: Tensor | slice = slice(None)) -> None:
        super().__init__()
        self.originals = linears
        self._order = order
        self.forward: Kernel = self._unpacked

    def pack(self, make_kernel: MakeKernel) -> None:
        """Switch to a kernel made from the joined weights, and free the original layers."""
        weight = self._joined([each.weight for each in self.originals])
        biases = [each.bias for each in self.originals if each.bias is not None]
        self.forward = make_kernel(weight, self._joined(biases) if biases else None)
        del self.originals

    def parts(self) -> Iterator[tuple[nn.Linear, int, Tensor | slice]]:
        """Yield each original layer, the column at which its outputs start, and their order."""
        start, order = 0, self._order
        for linear in self.originals:
            end = start + linear.out_features
            yield linear, start, order[start:end] - start if isinstance(order, Tensor) else order
            start = end

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        return (torch.cat(list(parts)) if len(parts) > 1 else parts[0])[self._order].detach()

    def _unpacked(self, rows: Tensor) -> Tensor:
        outputs = torch.cat([each(rows) for each in self.originals], dim=-1)
        return outputs[..., self._order].contiguous()


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Return whether a layer does no more than apply its weight and its bias.

    Quantization libraries leave the class as it is, and replace its weight or its `forward`, or add
    scales or hooks. A kernel made from the weight alone would skip those.
    """
    return (
        type(module) is nn.Linear
        and module.state_dict().keys() - {"bias"} == {"weight"}
        and type(module.weight) is nn.Parameter
        and module.weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and "forward" not in vars(module)
        and not (module._forward_pre_hooks or module._forward_hooks)
    )


def replace_linears(
    model: nn.Module, still_exact: Callable[[], bool], kept: Container[nn.Module] = ()
) -> list[Projection]:
    """Replace the model's plain linear layers, but for `kept`, with projections, and return those.

    If the model is then no longer exact, put the layers back and return an empty list.
    """
    places = []
    for parent in model.modules():
        for name, child in parent.named_children():
            if is_plain_linear(child) and child not in kept:
                places.append((parent, name, Projection(child)))
    for parent, name, projection in places:
        setattr(parent, name, projection)
    if still_exact():
        return [projection for _, _, projection in places]
    for parent, name, projection in places:
        setattr(parent, name, *projection.originals)
    return []


def plain_kernel(weight: Tensor, bias: Tensor | None) -> Kernel:
    return functools.partial(nn.functional.linear, weight=weight, bias=bias)
