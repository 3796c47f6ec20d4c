"""Linear layers with weights laid out ahead of time for the CPU's kernels."""

import functools
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TypeGuard

import torch
from torch import Tensor, nn

Kernel = Callable[[Tensor], Tensor]

_TINY = 1e-20


class Projection(nn.Module):
    """Replaces linear layers that share an input, with their outputs side by side in `order`.

    `order` moves an output only among those of its own layer.

    It keeps the originals until `pack` is called, so that a trial which fails has cost nothing. It
    has no `weight`, so the trial shows whether a model bypasses `forward`.
    """

    def __init__(self, *linears: nn.Linear, order: Tensor | slice = slice(None)) -> None:
        super().__init__()
        self.originals, self._order = linears, order
        self.forward: Kernel = self._unpacked

    def pack(self, make_kernel: Callable[[Tensor, Tensor | None], Kernel]) -> None:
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
    """Return whether a layer does no more than apply its float32 weight and its bias.

    Quantization libraries leave the class as it is, and replace its weight or its `forward`, or add
    scales or hooks. A kernel made from the weight alone would skip those.
    """
    return (
        type(module) is nn.Linear
        and module.state_dict().keys() - {"bias"} == {"weight"}
        and type(module.weight) is nn.Parameter
        and module.weight.dtype == torch.float32
        and "forward" not in vars(module)
        and not (module._forward_pre_hooks or module._forward_hooks)
    )


def replace_linears(
    model: nn.Module, still_exact: Callable[[], bool], kept: Container[nn.Module] = ()
) -> list[Projection]:
    """Replace the model's plain linear layers, but for `kept`, with projections, and return those.

    If the model is then no longer exact, put the layers back and return an empty list.
    """
    places = [
        (parent, name, Projection(child))
        for parent in model.modules()
        for name, child in parent.named_children()
        if is_plain_linear(child) and child not in kept
    ]
    for parent, name, projection in places:
        setattr(parent, name, projection)
    if still_exact():
        return [projection for _, _, projection in places]
    for parent, name, projection in places:
        setattr(parent, name, *projection.originals)
    return []


def exact_kernel(weight: Tensor, bias: Tensor | None) -> Kernel:
    """Return the fastest kernel that keeps float32's precision.

    Weights are kept in 16 bits where that loses nothing: decoding is bound by reading them, so this
    halves its time. Arithmetic stays float32.
    """
    if _has_fbgemm() and _fits_float16(weight):
        with warnings.catch_warnings(action="ignore"):
            packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda rows: multiply(rows, packed)
    if _has_onednn():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        multiply = torch.ops.mkldnn._linear_pointwise.default
        return lambda rows: multiply(rows, packed, bias, "none", [], "")
    return functools.partial(nn.functional.linear, weight=weight, bias=bias)


def int8_kernel(weight: Tensor, bias: Tensor | None) -> Kernel:
    """Return an 8-bit kernel, with a scale for each output's weights and each token's input."""
    if torch.backends.quantized.engine == "none":
        torch.backends.quantized.engine = "qnnpack"  # On ARM it is there, but not chosen.
    scales = weight.abs().amax(1).clamp(min=_TINY) / 127
    with warnings.catch_warnings(action="ignore"):
        zeros = torch.zeros(len(weight), dtype=torch.long)
        rounded = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
        packed = torch.ops.quantized.linear_prepack(rounded, None)
    multiply = torch.ops.quantized.linear_dynamic.default
    # Without VNNI, x86 adds products in 16 bits, which inputs of 8 bits would overflow.
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    seven_bits = _has_fbgemm() and not features.get("avx512_vnni")

    def kernel(rows: Tensor) -> Tensor:
        if rows.numel() == rows.shape[-1]:
            product: Tensor = multiply(rows, packed, seven_bits)
        else:
            # The kernel takes one scale for all rows, and some tokens are a thousand times larger.
            sizes = rows.abs().amax(-1, keepdim=True).clamp_(min=_TINY)
            product = multiply(rows / sizes, packed, seven_bits).mul_(sizes)
        if bias is not None:
            product += bias
        return product

    return kernel


def _fits_float16(weight: Tensor) -> bool:
    """Return whether float16 changes the weights less than float32's own rounding does.

    That is true of 16-bit checkpoints.
    """
    # In pieces that stay in the processor's cache.
    errors = [(piece - piece.half()).norm() for piece in weight.flatten().split(2**17)]
    return bool(torch.stack(errors).norm() <= weight.norm() * torch.finfo(torch.float32).eps / 2)


def _is_x86_with_vectors() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _has_fbgemm() -> bool:
    return (
        _is_x86_with_vectors()
        and torch.backends.quantized.engine in ("x86", "fbgemm")
        and hasattr(torch.ops.quantized, "linear_dynamic_fp16")
    )


def _has_onednn() -> bool:
    return _is_x86_with_vectors() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
