"""transformers' own layers around our attention, which fits nearly any architecture."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from corral.workers.engines.hf.attention.interface import AttentionLayer
from corral.workers.engines.hf.runner.batch import Decoder, ForwardBatch

IMPLEMENTATION = "corral_paged"

# Arguments of transformers' attention functions that cannot change the result here.
_HARMLESS_ARGUMENTS = {"cache_position", "position_ids"}


class UnknownAttention(Exception):
    """A layer asks for something that our attention would leave out, such as a bias."""


def stock_decoder(model: PreTrainedModel) -> Decoder:
    """Return a decoder that calls the model's own layers, which must use our attention."""

    def decode(batch: ForwardBatch) -> Tensor:
        batch.layers = []
        with batch.images.given_to(model):
            logits: Tensor = model(
                input_ids=batch.token_ids[None],
                position_ids=batch.position_ids,
                use_cache=False,
                logits_to_keep=batch.logit_rows,
                corral_batch=batch,
            ).logits[0]
        return logits

    return decode


def _paged_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    corral_batch: ForwardBatch,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Compute one layer's attention. transformers calls this with [1, heads, tokens, size]."""
    for name, argument in (others | {"attention_mask": attention_mask}).items():
        if isinstance(argument, Tensor) and name not in _HARMLESS_ARGUMENTS:
            raise UnknownAttention(f"its attention also takes {name}")
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = scaling or query.shape[2] ** -0.5
    layer = AttentionLayer(query.shape[1], scale, sliding_window, softcap, sinks=s_aux)
    keys, values = corral_batch.store(len(corral_batch.layers), key, value)
    corral_batch.layers.append(layer)
    return corral_batch.attend(query, keys, values, layer).contiguous()[None], None


AttentionInterface.register(IMPLEMENTATION, _paged_attention)
