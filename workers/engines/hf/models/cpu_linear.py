"""Matrix products for a CPU, with weights that are laid out ahead of time."""

import warnings

import torch
from torch import Tensor

from corral.workers.engines.hf.models.projection import Kernel, plain_kernel

_TINY = 1e-20


def has_bfloat16_instructions() -> bool:
    return _has_onednn() and _has_feature("avx512_bf16")


def has_amx() -> bool:
    return _has_feature("amx_bf16")


def exact_kernel(weight: Tensor, bias: Tensor | None) -> Kernel:
    """Return the fastest kernel that keeps the precision of the weight's dtype.

    float32 weights are kept in 16 bits where that loses nothing: decoding is bound by reading them,
    so this halves its time. Their arithmetic stays float32.
    """
    if weight.dtype == torch.float32 and _has_fbgemm() and _fits_float16(weight):
        with warnings.catch_warnings(action="ignore"):
            packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda rows: multiply(rows, packed)
    if _has_onednn():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        multiply = torch.ops.mkldnn._linear_pointwise.default
        return lambda rows: multiply(rows, packed, bias, "none", [], "")
    return plain_kernel(weight, bias)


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
    seven_bits = _has_fbgemm() and not _has_feature("avx512_vnni")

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


def _has_feature(name: str) -> bool:
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(features.get(name))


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
