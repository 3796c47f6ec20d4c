"""Whisper's forward passes, over caches in which each window has a slot.

transformers' decoder needs all rows of a batch at one position. Here each row has its own, so
windows join and leave at any step.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from corral.protocol.wire import SAMPLE_RATE
from corral.workers.engines.hf.models.cpu_linear import exact_kernel


class SlottedWhisper:
    """A Whisper model with its caches. A pass computes a run of neighbouring slots."""

    def __init__(self, model: Any, extractor: Any, slots: int) -> None:
        config = model.config
        self.device: torch.device = model.device
        self._dtype = model.dtype
        self._extractor = extractor
        self._heads = config.decoder_attention_heads
        if self.device.type == "cpu":
            _pack_linear_layers(model)
        self._encoder = model.model.encoder
        self._decoder = model.model.decoder
        self._output = model.proj_out

        def cache(positions: int) -> Tensor:
            shape = config.decoder_layers, 2, slots, self._heads, positions
            head_size = config.d_model // self._heads
            return torch.empty(*shape, head_size, dtype=self._dtype, device=self.device)

        self._audio_cache = cache(config.max_source_positions)
        self._text_cache = cache(config.max_target_positions)

    @staticmethod
    def slot_bytes(model: Any) -> int:
        config = model.config
        positions = config.max_source_positions + config.max_target_positions
        return int(config.decoder_layers * 2 * positions * config.d_model * model.dtype.itemsize)

    def encode(self, slot: int, samples: bytes) -> None:
        """Give a slot to a window: store its keys and values for every layer of the decoder."""
        waveform = np.frombuffer(samples, "<i2").astype(np.float32) / 2**15
        features = self._extractor(
            waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt", device=str(self.device)
        ).input_features
        states = self._encoder(features.to(self.device, self._dtype)).last_hidden_state
        for layer, (keys, values) in zip(self._decoder.layers, self._audio_cache, strict=True):
            keys[slot] = self._split_heads(layer.encoder_attn.k_proj(states))[0]
            values[slot] = self._split_heads(layer.encoder_attn.v_proj(states))[0]
        self._text_cache[:, :, slot] = 0  # A mask does not hide a NaN.

    def move(self, source: int, target: int) -> None:
        for cache in (self._audio_cache, self._text_cache):
            cache[:, :, target] = cache[:, :, source]

    def decode(self, first_slot: int, token_ids: list[list[int]], starts: list[int]) -> Tensor:
        """Add equally many tokens to each slot from its start, and return its next logits."""
        ids = torch.tensor(token_ids, device=self.device)
        count, width = ids.shape
        slots = slice(first_slot, first_slot + count)
        length = max(starts) + width
        places = torch.arange(length, device=self.device)
        positions = ids.new_tensor(starts)[:, None] + places[:width]
        rows = torch.arange(count, device=self.device)[:, None]
        visible = places <= positions[:, None, :, None]

        decoder = self._decoder
        hidden = decoder.embed_tokens(ids) + decoder.embed_positions.weight[positions]
        caches = self._text_cache[:, :, slots, :, :length], self._audio_cache[:, :, slots]
        for layer, (keys, values), audio in zip(decoder.layers, *caches, strict=True):
            attention, normed = layer.self_attn, layer.self_attn_layer_norm(hidden)
            keys[rows, :, positions] = attention.k_proj(normed).unflatten(2, (self._heads, -1))
            values[rows, :, positions] = attention.v_proj(normed).unflatten(2, (self._heads, -1))
            hidden += self._attend(attention, normed, keys, values, visible)
            normed = layer.encoder_attn_layer_norm(hidden)
            hidden += self._attend(layer.encoder_attn, normed, audio[0], audio[1])
            normed = layer.final_layer_norm(hidden)
            hidden += layer.fc2(layer.activation_fn(layer.fc1(normed)))
        logits: Tensor = self._output(decoder.layer_norm(hidden[:, -1]))
        return logits.float()

    def _attend(
        self,
        attention: Any,
        hidden: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None = None,
    ) -> Tensor:
        queries = self._split_heads(attention.q_proj(hidden))
        if queries.is_cpu and mask is None:
            # For a few queries, torch's fused kernel is the slower one, and by far in 16 bits.
            scores = (queries * attention.scaling) @ keys.mT
            mixed = scores.softmax(-1) @ values
        else:
            mixed = scaled_dot_product_attention(queries, keys, values, mask)
        output: Tensor = attention.out_proj(mixed.transpose(1, 2).flatten(2))
        return output

    def _split_heads(self, states: Tensor) -> Tensor:
        return states.view(*states.shape[:2], self._heads, -1).transpose(1, 2)


class _PackedLinear(nn.Module):
    """A linear layer with the fastest of a CPU's exact kernels."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.forward = exact_kernel(linear.weight, linear.bias)


def _pack_linear_layers(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, _PackedLinear(child))
