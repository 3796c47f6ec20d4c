"""The recurrent layers of hybrid models, for packed tokens, from the stock layers' own weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from corral.workers.engines.hf.models.recurrence import RecurrentBatch
from corral.workers.engines.hf.runner.batch import ForwardBatch

Mix = Callable[[Any, Tensor, RecurrentBatch], Tensor]
"""Computes a stock layer's output for [tokens, width]."""


class PackedMixer(nn.Module):
    """Stands in for a stock layer that mixes tokens through a state."""

    def __init__(self, stock: nn.Module, mix: Mix) -> None:
        super().__init__()
        self.stock = stock
        self._mix = mix

    def forward(self, hidden_states: Tensor, *, corral_batch: ForwardBatch, **_: Any) -> Tensor:
        return self._mix(self.stock, hidden_states[0], corral_batch.recurrent)[None]


def find_mixers(model: nn.Module) -> list[tuple[nn.Module, str, PackedMixer]]:
    """Return each recurrent layer that is known here as its parent, its name and its stand-in."""
    found = []
    for parent in model.modules():
        for name, child in parent.named_children():
            mix = _MIXERS.get(type(child).__name__)
            is_stock = type(child).__module__.startswith("transformers.")
            if mix and is_stock and getattr(child, "activation", "silu") == "silu":
                found.append((parent, name, PackedMixer(child, mix)))
    return found


def _short_convolution(layer: Any, hidden: Tensor, batch: RecurrentBatch) -> Tensor:
    gate_in, gate_out, inputs = layer.in_proj(hidden).chunk(3, dim=1)
    output: Tensor = layer.out_proj(gate_out * batch.convolve(layer.conv, gate_in * inputs))
    return output


def _gated_delta_net(layer: Any, hidden: Tensor, batch: RecurrentBatch) -> Tensor:
    heads = layer.num_v_heads
    mixed = silu(batch.convolve(layer.conv1d, layer.in_proj_qkv(hidden))).float()
    paired, value = mixed.split([2 * layer.key_dim, layer.value_dim], dim=1)
    paired = paired.unflatten(1, (-1, layer.head_k_dim))
    paired = paired * paired.square().sum(dim=2, keepdim=True).add_(1e-6).rsqrt_()
    query, key = _for_each_head(paired, 2 * heads).chunk(2, dim=1)
    step = softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)
    attended = batch.attend(
        layer,
        query * layer.head_k_dim**-0.5,
        key,
        value.unflatten(1, (heads, -1)),
        log_decay=(-layer.A_log.float().exp() * step)[..., None],
        delta_rate=layer.in_proj_b(hidden).sigmoid().float()[..., None],
    )
    gate = layer.in_proj_z(hidden).reshape(-1, layer.head_v_dim)
    normed = layer.norm(attended.reshape(gate.shape).type_as(hidden), gate)
    output: Tensor = layer.out_proj(normed.view(len(hidden), -1))
    return output


def _mamba2(layer: Any, hidden: Tensor, batch: RecurrentBatch) -> Tensor:
    heads, width = layer.num_heads, layer.intermediate_size
    gate, mixed, step = layer.in_proj(hidden).split([width, layer.conv_dim, heads], dim=1)
    mixed = silu(batch.convolve(layer.conv1d, mixed)).float()
    inputs = mixed[:, :width].unflatten(1, (heads, -1))
    # Mamba calls them B and C.
    paired = mixed[:, width:].unflatten(1, (-1, layer.ssm_state_size))
    key, query = _for_each_head(paired, 2 * heads).chunk(2, dim=1)
    step = softplus(step + layer.dt_bias).clamp(*layer.time_step_limit).float()[..., None]
    log_decay = -layer.A_log.float().exp()[:, None] * step
    attended = batch.attend(layer, query, key, inputs * step, log_decay)
    normed = layer.norm(torch.addcmul(attended, inputs, layer.D[:, None]).flatten(1), gate)
    output: Tensor = layer.out_proj(normed.type_as(hidden))
    return output


def _for_each_head(groups: Tensor, heads: int) -> Tensor:
    """Repeat [tokens, groups, size] for the heads that share each group."""
    return groups[:, :, None].expand(-1, -1, heads // groups.shape[1], -1).flatten(1, 2)


# Listed by name, because a short trial would miss a difference that only some inputs bring out.
_MIXERS: dict[str, Mix] = {
    "GraniteMoeHybridMambaLayer": _mamba2,
    "Lfm2MoeShortConv": _short_convolution,
    "Lfm2ShortConv": _short_convolution,
    "Qwen3_5GatedDeltaNet": _gated_delta_net,
    "Qwen3_5MoeGatedDeltaNet": _gated_delta_net,
}
