"""Runs Llama-like models in a few operations a layer, from the stock model's own weights.

In the stock layers, the small operations between the matrix products take about as long as the
products do. On a GPU each is a launch, and on a CPU each runs cold, after a product has swept the
processor's caches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from corral.workers.engines.hf.attention.interface import AttentionLayer
from corral.workers.engines.hf.models.modules import text_modules
from corral.workers.engines.hf.models.projection import Projection, is_plain_linear
from corral.workers.engines.hf.runner.batch import ForwardBatch

# Listed by name, because a short trial would miss a difference that only some inputs bring out.
_FUSABLE_MODEL_TYPES = {"granite", "granitemoehybrid", "llama", "mistral", "qwen2", "qwen3"}
_STOCK = ("torch.nn.", "transformers.")


class Norm(Protocol):
    def __call__(self, hidden: Tensor, update: Tensor | None = None) -> Tensor:
        """Add the scaled update to `hidden` in place, and return that sum's RMS norm."""


class Rotary(Protocol):
    order: Tensor | slice
    """The order in which it needs the outputs of the projections for queries, keys and values."""

    def __call__(
        self, heads: Tensor, angles: Any, batch: ForwardBatch, number: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Norm and rotate a layer's queries and keys, and store its keys and values.

        Return the queries, and the layer's whole cache.
        """


class Kernels(NamedTuple):
    """What one kind of device runs between the matrix products."""

    norm: Callable[[Any, float], Norm]
    """Takes the stock norm, and the scale of the updates."""
    rotary: Callable[[Any], Rotary]
    """Takes the stock attention."""
    silu_gate: Callable[[Tensor], Tensor]
    angles: Callable[[Tensor, Tensor], Any] = lambda cos, sin: (cos.contiguous(), sin.contiguous())
    """Takes the tokens' cosines and sines, and returns them as a `Rotary` needs them."""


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
    )


class FusedDecoder:
    """Computes a batch's logits with fused layers in place of the model's own.

    It holds no stock layer, so each weight is freed once its projection is packed.
    """

    def __init__(self, model: Any, attention: list[AttentionLayer], kernels: Kernels) -> None:
        config, body = model.config.get_text_config(), model.get_decoder()
        self._kernels = kernels
        self._embedding = body.embed_tokens
        self._embedding_scale = getattr(config, "embedding_multiplier", 1)
        self._rotary_embedding = body.rotary_emb
        update_scale = getattr(config, "residual_multiplier", 1)
        self._layers = [
            _Layer(stock, own, kernels, update_scale)
            for stock, own in zip(body.layers, attention, strict=True)
        ]
        self._norm = kernels.norm(body.norm, update_scale)
        self._head = Projection(model.get_output_embeddings())
        self._logit_divisor = getattr(config, "logits_scaling", 1)
        self.projections = [self._head]
        for layer in self._layers:
            self.projections += layer.projections

    def __call__(self, batch: ForwardBatch) -> Tensor:
        embedded = batch.images.insert(self._embedding.forward(batch.token_ids))
        hidden = embedded * self._embedding_scale
        cos, sin = self._rotary_embedding(hidden, batch.position_ids)
        angles = self._kernels.angles(cos[0], sin[0])
        update = None
        for number, layer in enumerate(self._layers):
            attended = layer.attend(hidden, update, angles, batch, number)
            if layer is self._layers[-1]:
                # The other rows have given their keys and values, and nothing more needs them.
                hidden = hidden.index_select(0, batch.logit_rows)
                attended = attended.index_select(0, batch.logit_rows)
                if batch.lora:
                    batch.lora.keep_rows(batch.plan.logit_rows.tolist())
            update = layer.feed_forward(hidden, attended)
        logits = self._head.forward(self._norm(hidden, update))
        return logits if self._logit_divisor == 1 else logits.div_(self._logit_divisor)


class _Layer:
    """One decoder layer, with one product for Q, K and V and one for the MLP's gate and up."""

    def __init__(
        self, stock: Any, attention: AttentionLayer, kernels: Kernels, update_scale: float
    ) -> None:
        own = stock.self_attn
        self._attention = attention
        self._head_size = own.head_dim
        self._first_norm = kernels.norm(stock.input_layernorm, update_scale)
        self._rotary = kernels.rotary(own)
        self._qkv = Projection(own.q_proj, own.k_proj, own.v_proj, order=self._rotary.order)
        self._out = Projection(own.o_proj)

        self._second_norm = kernels.norm(stock.post_attention_layernorm, update_scale)
        self._silu_gate = kernels.silu_gate
        if hasattr(stock, "shared_mlp"):
            self._gate_up = Projection(stock.shared_mlp.input_linear)
            self._down = Projection(stock.shared_mlp.output_linear)
        else:
            self._gate_up = Projection(stock.mlp.gate_proj, stock.mlp.up_proj)
            self._down = Projection(stock.mlp.down_proj)
        self.projections = [self._qkv, self._out, self._gate_up, self._down]

    def attend(
        self, hidden: Tensor, update: Tensor | None, angles: Any, batch: ForwardBatch, number: int
    ) -> Tensor:
        """Add the last layer's update to `hidden`, and return the attention's heads."""
        projected = self._qkv.forward(self._first_norm(hidden, update))
        heads = projected.view(projected.shape[0], -1, self._head_size)
        query, keys, values = self._rotary(heads, angles, batch, number)
        return batch.attend(query, keys, values, self._attention).flatten(1)

    def feed_forward(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """Add the attention's update to `hidden`, and return the MLP's."""
        normed = self._second_norm(hidden, self._out.forward(attended))
        return self._down.forward(self._silu_gate(self._gate_up.forward(normed)))


def head_counts(attention: Any) -> list[int]:
    """Return how many heads a stock attention has for queries, for keys and for values."""
    parts = attention.q_proj, attention.k_proj, attention.v_proj
    return [part.out_features // attention.head_dim for part in parts]


def head_norms(attention: Any) -> tuple[list[Tensor | None], float]:
    """Return the weights that norm each query and each key, if there are any, and their epsilon."""
    if not hasattr(attention, "q_norm"):
        return [None, None], 0.0
    norms = attention.q_norm, attention.k_norm
    return [norm.weight.detach() for norm in norms], attention.q_norm.variance_epsilon
