"""Finds out whether an architecture runs exactly with its sequences packed into one row."""

import logging
import random
from typing import Any

import torch
from torch import Tensor

from corral.errors import first_line
from corral.protocol.wire import Submit
from corral.workers.engines.hf.models.mixers import find_mixers
from corral.workers.engines.hf.models.recurrence import StateCache
from corral.workers.engines.hf.runner.batch import IMPLEMENTATION, KVCache, UnknownAttention
from corral.workers.engines.hf.runner.packed import Decoder, PackedRunner, stock_decoder
from corral.workers.engines.hf.scheduling.sequence import Chunk, Sequence
from corral.workers.engines.hf.scheduling.slots import StateSlots

_LENGTHS = (12, 7)
_PLAIN_LAYERS = {"attention", "full_attention", "sliding_attention"}
_RECURRENT_LAYERS = {"conv", "linear_attention", "mamba"}


class PackingTrial:
    """Compares the packed path's logits with the stock model's, on two short sequences.

    Its caches learn the shapes that the model needs.
    """

    def __init__(self, model: Any, context: int) -> None:
        self._model = model
        self._context = context
        self.device: torch.device = model.device
        self.vocab_size: int = model.config.get_text_config().vocab_size
        self.cache = KVCache(blocks=len(_LENGTHS), block_size=max(_LENGTHS))
        self.states = StateCache(StateSlots(running=len(_LENGTHS), snapshots=0))
        self.windows: list[int | None] = []
        self._mixers = find_mixers(model)
        if self._mixers:  # It would advise kernels for the stock layers, which run only here.
            logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
        choose = random.Random(0).choices
        self._prompts = [choose(range(self.vocab_size), k=length) for length in _LENGTHS]
        self._expected = self._stock_logits()
        self._tolerance = 1e-4 if model.dtype == torch.float32 else 2 * self._rounding_error()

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
        if problem := self.problem_in_run(stock_decoder(self._model)):
            language_model.set_attn_implementation(stock)
            for parent, name, mixer in self._mixers:
                setattr(parent, name, mixer.stock)
        return problem

    def problem_in_run(self, decoder: Decoder) -> str | None:
        """Run the decoder on packed input. Return why it is not exact, or None if it is."""
        runner = PackedRunner(decoder, self.cache, self.states, self.device)
        try:
            actual = self._packed_logits(runner)
        except UnknownAttention as error:
            return str(error)
        except Exception as error:  # Whatever a model does with input that it did not expect.
            return f"it fails on packed input ({first_line(error)})"
        self.windows = runner.windows
        if self._has_window() and not any(self.windows):
            return "it keeps its sliding window in a mask"
        if actual.shape != self._expected.shape or not self._is_close(actual):
            return "its logits differ when sequences are packed"
        return None

    def _stock_logits(self) -> Tensor:
        prompts = (torch.tensor([prompt], device=self.device) for prompt in self._prompts)
        rows = [self._model(input_ids=ids, use_cache=False).logits[0] for ids in prompts]
        return torch.cat(rows).float()

    def _packed_logits(self, runner: PackedRunner) -> Tensor:
        """Feed all but the last token of each prompt in one step, and those in a second."""
        sequences = [Sequence(Submit(prompt, 1, score_from=1)) for prompt in self._prompts]
        for block, sequence in enumerate(sequences):
            sequence.blocks, sequence.slot = [block], self.states.slots.take(None)
        for sequence in sequences:
            self.states.slots.release(sequence.slot)
        prefilled = runner.run([Chunk.of(s, 0, len(s.tokens) - 1) for s in sequences])
        decoded = runner.run([Chunk.of(s, len(s.tokens) - 1, len(s.tokens)) for s in sequences])
        pairs = zip(prefilled.split([n - 1 for n in _LENGTHS]), decoded.split(1), strict=True)
        return torch.cat([part for pair in pairs for part in pair]).float()

    def _rounding_error(self) -> float:
        """Return how far the stock logits move when the embeddings change in their last bit."""
        factor = 1 + torch.finfo(self._model.dtype).eps
        embedding = self._model.get_input_embeddings()
        with embedding.register_forward_hook(lambda module, inputs, output: output * factor):
            return self._usual_error(self._stock_logits())

    def _usual_error(self, logits: Tensor) -> float:
        """Return the rows' upper quartile: rounding may send one token to another expert."""
        errors = (logits - self._expected).norm(dim=1) / self._expected.norm(dim=1)
        return float(errors.quantile(0.75))

    def _is_close(self, actual: Tensor) -> bool:
        whole = (actual - self._expected).norm() / self._expected.norm()
        limit = self._tolerance if self._model.dtype == torch.float32 else 0.1
        return bool(whole <= limit) and self._usual_error(actual) <= self._tolerance

    def _problem_in_config(self) -> str | None:
        """Return a reason against packing that a short trial would not show, or None."""
        config = self._model.config.get_text_config()
        known = _PLAIN_LAYERS | _RECURRENT_LAYERS if self._mixers else _PLAIN_LAYERS
        if others := set(getattr(config, "layer_types", None) or ()) - known:
            return f"it has {' and '.join(sorted(others))} layers"
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            short = rope.get("original_max_position_embeddings", 0)
            if self._context > short:
                return f"it rescales positions unless --max-context is at most {short}"
        return None

    def _has_window(self) -> bool:
        config = self._model.config.get_text_config()
        layers = getattr(config, "layer_types", None) or ["sliding_attention"]
        window = getattr(config, "sliding_window", None) or self._context
        return "sliding_attention" in layers and window < self._context
