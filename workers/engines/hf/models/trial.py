"""Finds out whether a way to run a model gives the stock model's logits."""

import contextlib
import functools
import logging
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from corral.errors import first_line
from corral.workers.engines.hf.attention.interface import AttentionLayer, Backend, KVCache
from corral.workers.engines.hf.attention.torch_backend import TorchBackend
from corral.workers.engines.hf.models.mixers import find_mixers
from corral.workers.engines.hf.models.recurrence import StateCache
from corral.workers.engines.hf.models.stock import IMPLEMENTATION, UnknownAttention, stock_decoder
from corral.workers.engines.hf.runner.batch import Decoder
from corral.workers.engines.hf.runner.dummy_steps import (
    logits_in_steps,
    random_prompts,
    scored_sequences,
)
from corral.workers.engines.hf.runner.packed import PackedRunner
from corral.workers.engines.hf.scheduling.sequence import Sequence

_LENGTHS = (12, 7)
_LARGEST_BLOCK = 256
_PLAIN_LAYERS = {"attention", "full_attention", "sliding_attention"}
# Past so many tokens, attention sees only a selection of them.
_LIMITS_OF_ATTENTION = ("index_topk", "keep_window_size")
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
        if problem := self._problem_in_config() or self._problem_with_positions():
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
        # Each type of layer may have parameters of its own.
        for own in [rope, *(each for each in rope.values() if isinstance(each, dict))]:
            short = _unscaled_length(own, config)
            if short is not None and self.context > short:
                return f"it rescales positions unless --max-context is at most {short}"
        for key in _LIMITS_OF_ATTENTION:
            limit = getattr(config, key, None)
            if isinstance(limit, int) and 0 < limit < self.context:
                return f"its attention leaves out tokens unless --max-context is at most {limit}"
        return None

    def _problem_with_positions(self) -> str | None:
        """Find a layer that takes its tokens' positions from the cache, as Llama 4's do.

        In a packed row they would be wrong, though perhaps only past the trial's few tokens.
        """
        attention = [each for each in self._model.modules() if "Attention" in type(each).__name__]
        watched: list[Any] = []
        was_asked = False

        def length_of(cache: Any, *arguments: Any, **keywords: Any) -> Any:
            nonlocal was_asked
            was_asked = True
            return type(cache).get_seq_length(cache, *arguments, **keywords)

        def enter(module: Any, arguments: Any, keywords: dict[str, Any]) -> None:
            for cache in (*arguments, *keywords.values()):
                if isinstance(cache, Cache):
                    watched.append(cache)
                    vars(cache)["get_seq_length"] = functools.partial(length_of, cache)

        def leave(*_: Any) -> None:
            while watched:
                vars(watched.pop()).pop("get_seq_length", None)

        with contextlib.ExitStack() as hooks:
            for module in attention:
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
            ids = torch.tensor([self._prompts[1]], device=self.device)
            # A checkpoint's own code may not know today's caches, and still run packed.
            with contextlib.suppress(Exception):
                self._model(input_ids=ids, use_cache=True)
        return "its attention takes the positions of tokens from its cache" if was_asked else None

    def _has_window(self) -> bool:
        config = self._model.config.get_text_config()
        layers = getattr(config, "layer_types", None) or ["sliding_attention"]
        window = getattr(config, "sliding_window", None) or self.context
        return "sliding_attention" in layers and window < self.context


def _unscaled_length(rope: dict[str, Any], config: Any) -> int | None:
    """Return the length, if any, past which rotary angles depend on the longest sequence."""
    rope_type = str(rope.get("rope_type"))
    if rope_type == "longrope" or "long_mscale" in rope:
        return int(rope.get("original_max_position_embeddings", 0))
    return int(config.max_position_embeddings) if "dynamic" in rope_type else None


def _usual_error(actual: Tensor, expected: Tensor) -> float:
    """Return the rows' upper quartile: rounding may send one token to another expert."""
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    return float(errors.quantile(0.75))
