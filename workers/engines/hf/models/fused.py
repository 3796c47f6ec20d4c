"""Runs Llama-like models in a third of the operations, from the stock model's own weights.

On a CPU each matrix product sweeps the processor's caches, so the small operations between the
products run cold, and in the stock layers they take longer than the products do.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn.functional import silu

from corral.workers.engines.hf.models.modules import text_modules
from corral.workers.engines.hf.models.projection import Projection, is_plain_linear
from corral.workers.engines.hf.runner.batch import Batch

# Listed by name, because a short trial would miss a difference that only some inputs bring out.
_FUSABLE_MODEL_TYPES = {"granite", "granitemoehybrid", "llama", "mistral", "qwen2", "qwen3"}
_STOCK = ("torch.nn.", "transformers.")


def can_fuse(model: Any) -> bool:
    """Return whether `FusedDecoder` supports this model."""
    config, modules = model.config.get_text_config(), text_modules(model)
    return (
        config.model_type in _FUSABLE_MODEL_TYPES
        # Remote code and adapters have layers that do more than their weights say.
        and all(type(each).__module__.startswith(_STOCK) for each in modules)
        and all(is_plain_linear(each) for each in modules if isinstance(each, nn.Linear))
        and config.hidden_act == "silu"
        and not getattr(config, "num_local_experts", 0)
        and not getattr(model.config, "quantization_config", None)
        and model.get_decoder().rotary_emb is not None
        and model.dtype == torch.float32
    )


class FusedDecoder:
    """Computes a batch's logits with fused layers in place of the model's own.

    It holds no stock layer, so each weight is freed once its projection is packed.
    """

    def __init__(self, model: Any, windows: list[int | None]) -> None:
        config, body = model.config.get_text_config(), model.get_decoder()
        self._embedding, self._rotary = body.embed_tokens.weight.detach(), body.rotary_emb
        self._embedding_scale = getattr(config, "embedding_multiplier", 1)
        self._logit_divisor = getattr(config, "logits_scaling", 1)
        self._layers = [_Layer(*pair) for pair in zip(body.layers, windows, strict=True)]
        self._norm, self._head = _Norm(body.norm), Projection(model.get_output_embeddings())
        self.projections = [self._head, *(p for layer in self._layers for p in layer.projections)]

    def __call__(self, batch: Batch, rows: Tensor) -> Tensor:
        hidden = batch.images.insert(self._embedding[batch.token_ids[0]]) * self._embedding_scale
        cos, sin = (half[0].chunk(2, dim=-1)[0] for half in self._rotary(hidden, batch.positions))
        rotations = torch.complex(cos, sin)[:, None]
        for layer in self._layers:
            attended = layer.attend(hidden, rotations, batch)
            if layer is self._layers[-1]:
                # The other rows have given their keys and values, and nothing more needs them.
                hidden, attended = hidden[rows], attended[rows]
                if batch.lora:
                    batch.lora.keep_rows(rows.tolist())
            layer.finish(hidden, attended)
        logits = self._head.forward(self._norm(hidden))
        return logits if self._logit_divisor == 1 else logits.div_(self._logit_divisor)


class _Norm:
    """RMS norm in four operations: sqrt(mean(x²) + ε) is hypot(|x|, sqrt(nε)) / sqrt(n)."""

    def __init__(self, stock: Any, order: Tensor | slice = slice(None)) -> None:
        size = len(stock.weight)
        self._weight = stock.weight.detach()[order] * size**0.5
        self._least_length = torch.tensor((size * stock.variance_epsilon) ** 0.5)

    def __call__(self, rows: Tensor) -> Tensor:
        lengths = vector_norm(rows, dim=-1, keepdim=True).hypot_(self._least_length)
        return rows.div(lengths).mul_(self._weight)


class _Layer:
    """One decoder layer, with one product for Q, K and V and one for the MLP's gate and up."""

    def __init__(self, stock: Any, window: int | None) -> None:
        attention = stock.self_attn
        size = self._head_size = attention.head_dim
        parts = (attention.q_proj, attention.k_proj, attention.v_proj)
        self._heads = [part.out_features // size for part in parts]
        # The stock rotation pairs a head's halves. Side by side, a pair is a complex number and
        # its rotation one product. Queries and keys are reordered alike, so no score changes.
        paired = torch.arange(size).view(2, -1).T.flatten()
        order = torch.arange(sum(self._heads) * size).view(-1, size)
        self._rotated = self._heads[0] + self._heads[1]
        order[: self._rotated] = order[: self._rotated, paired]
        self._qkv = Projection(*parts, order=order.flatten())
        self._out = Projection(attention.o_proj)
        self._head_norms = [
            _Norm(getattr(attention, name), paired)
            for name in ("q_norm", "k_norm")
            if hasattr(attention, name)
        ]
        self._window, self._scale = window, attention.scaling

        if mlp := getattr(stock, "shared_mlp", None):
            self._gate_up, self._down = Projection(mlp.input_linear), Projection(mlp.output_linear)
        else:
            mlp = stock.mlp
            self._gate_up = Projection(mlp.gate_proj, mlp.up_proj)
            self._down = Projection(mlp.down_proj)
        self._first_norm = _Norm(stock.input_layernorm)
        self._second_norm = _Norm(stock.post_attention_layernorm)
        self._residual_scale = getattr(stock, "residual_multiplier", 1)
        self.projections = [self._qkv, self._out, self._gate_up, self._down]

    def attend(self, hidden: Tensor, rotations: Tensor, batch: Batch) -> Tensor:
        heads = self._qkv.forward(self._first_norm(hidden)).view(len(hidden), -1, self._head_size)
        query, key, value = heads.split_with_sizes(self._heads, dim=1)
        for part, norm in zip((query, key), self._head_norms, strict=False):
            part.copy_(norm(part))
        heads.view(torch.complex64)[:, : self._rotated].mul_(rotations)
        return batch.attend(query, key, value, self._window, self._scale).flatten(1)

    def finish(self, hidden: Tensor, attended: Tensor) -> None:
        """Add the attention's output, and then the MLP's, to `hidden`."""
        hidden.add_(self._out.forward(attended), alpha=self._residual_scale)
        gate, up = self._gate_up.forward(self._second_norm(hidden)).chunk(2, dim=1)
        hidden.add_(self._down.forward(silu(gate).mul_(up)), alpha=self._residual_scale)
