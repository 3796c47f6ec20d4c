"""Finds out whether a way to run a model gives the stock model's logits."""

import logging
from typing import Any

import torch
from torch import Tensor

from corral.errors import first_line
from corral.workers.engines.hf.attention.cache import KVCache
from corral.workers.engines.hf.attention.interface import AttentionLayer, Backend
from corral.workers.engines.hf.attention.torch_backend import TorchBackend
from corral.workers.engines.hf.models.mixers import find_mixers
from corral.workers.engines.hf.models.recurrence import StateCache
from corral.workers.engines.hf.models.stock import IMPLEMENTATION, UnknownAttention, stock_decoder
from corral.workers.engines.hf.runner.batch import Decoder
from corral.workers.engines.hf.runner.packed import PackedRunner
from corral.workers.engines.hf.runner.rehearsal import (
    logits_in_steps,
    random_prompts,
    scored_sequences,
)
from corral.workers.engines.hf.scheduling.sequence import Sequence

_LENGTHS = (12, 7)
_LARGEST_BLOCK = 256
_PLAIN_LAYERS = {"attention", "full_attention", "sliding_attention"}
_RECURRENT_LAYERS = {"conv", "linear_attention", "mamba"}


class Trial:
    """Compares logits of the packed path with the stock model's, on two short sequences.

    `cache` and `states` have the shapes that the last decoder to pass has needed.
    """

    def __init__(self, model: Any, context: int, block_size: int) -> None:
        self._model = model
        self.context = context
        # The engine's own, if that takes little memory, so that no kernel is compiled twice.
        self.block_size = min(block_size, _LARGEST_BLOCK)
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.vocab_size: int = model.config.get_text_config().vocab_size
        self.cache = KVCache(0, self.block_size)
        self.states = StateCache(0)
        self.attention: list[AttentionLayer] = []
        self._mixers = find_mixers(model)
        if self._mixers:  # It would advise kernels for the stock layers, which run only here.
            logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
        self._prompts = random_prompts(_LENGTHS, self.vocab_size)
        self._expected = self._stock_logits()
        self._tolerance = 1e-4 if self.dtype == torch.float32 else 2 * self._rounding_error()

    def switch_model(self) -> str | None:
        """Switch the model to our layers, or leave it as it was and return the reason."""
        if problem := self._problem_in_config():
            return problem
        # A vision tower keeps its own attention.
        has_tower = self._model.config.get_text_config() is not self._model.config
        language_model = self._model.get_decoder() if has_tower else self._model
        stock = language_model.config._attn_implementation
        language_model.set_attn_implementation(IMPLEMENTATION)
        for parent, name, mixer in self._mixers:
            setattr(parent, name, mixer)
        if problem := self.problem_in_run(stock_decoder(self._model), TorchBackend(self.device)):
            language_model.set_attn_implementation(stock)
            for parent, name, mixer in self._mixers:
                setattr(parent, name, mixer.stock)
        return problem

    def problem_in_run(self, decoder: Decoder, backend: Backend) -> str | None:
        """Run the decoder on packed input. Return why it is not exact, or None if it is."""
        sequences = scored_sequences(self._prompts, self.block_size)
        runner = self.runner_for(sequences, decoder, backend)
        try:
            actual = torch.cat(logits_in_steps(runner, sequences, cuts=[1]))
        except UnknownAttention as error:
            return str(error)
        except Exception as error:  # Whatever a model does with input that it did not expect.
            return f"it fails on packed input ({first_line(error)})"
        attention = self.attention or runner.batch.layers
        if self._has_window() and not any(layer.window for layer in attention):
            return "it keeps its sliding window in a mask"
        if not self.is_close(actual, self._expected):
            return "its logits differ when sequences are packed"
        self.attention, self.cache, self.states = attention, runner.cache, runner.states
        return None

    def runner_for(
        self, sequences: list[Sequence], decoder: Decoder, backend: Backend
    ) -> PackedRunner:
        """Return a runner with new caches, which hold just these sequences."""
        cache = KVCache(sum(len(sequence.blocks) for sequence in sequences), self.block_size)
        return PackedRunner(decoder, backend, cache, StateCache(len(sequences)), self.device)

    def is_close(self, actual: Tensor, expected: Tensor) -> bool:
        """Return whether two runs' logits differ by no more than rounding explains."""
        if actual.shape != expected.shape:
            return False
        actual, expected = actual.float(), expected.float()
        whole = (actual - expected).norm() / expected.norm()
        limit = self._tolerance if self.dtype == torch.float32 else 0.1
        return bool(whole <= limit) and _usual_error(actual, expected) <= self._tolerance

    def _stock_logits(self) -> Tensor:
        prompts = (torch.tensor([prompt], device=self.device) for prompt in self._prompts)
        rows = [self._model(input_ids=ids, use_cache=False).logits[0] for ids in prompts]
        return torch.cat(rows).float()

    def _rounding_error(self) -> float:
        """Return how far the stock logits move when the embeddings change in their last bit."""
        factor = 1 + torch.finfo(self.dtype).eps
        embedding = self._model.get_input_embeddings()
        with embedding.register_forward_hook(lambda module, inputs, output: output * factor):
            return _usual_error(self._stock_logits(), self._expected)

    def _problem_in_config(self) -> str | None:
        """Return a reason against packing that a short trial would not show, or None."""
        config = self._model.config.get_text_config()
        known = _PLAIN_LAYERS | _RECURRENT_LAYERS if self._mixers else _PLAIN_LAYERS
        if others := set(getattr(config, "layer_types", None) or ()) - known:
            return f"it has {' and '.join(sorted(others))} layers"
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            short = rope.get("original_max_position_embeddings", 0)
            if self.context > short:
                return f"it rescales positions unless --max-context is at most {short}"
        return None

    def _has_window(self) -> bool:
        config = self._model.config.get_text_config()
        layers = getattr(config, "layer_types", None) or ["sliding_attention"]
        window = getattr(config, "sliding_window", None) or self.context
        return "sliding_attention" in layers and window < self.context


def _usual_error(actual: Tensor, expected: Tensor) -> float:
    """Return the rows' upper quartile: rounding may send one token to another expert."""
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    return float(errors.quantile(0.75))
