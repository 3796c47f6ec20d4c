"""Finds out whether an architecture runs exactly with its sequences packed into one row."""

import random

import torch
from transformers import PreTrainedModel

from corral.errors import first_line
from corral.protocol.wire import Submit
from corral.workers.engines.hf.attention import IMPLEMENTATION, KVCache
from corral.workers.engines.hf.runners import Decoder, PackedRunner, stock_decoder
from corral.workers.engines.hf.sequence import Chunk, Sequence

_LENGTHS = (12, 7)
_PLAIN_LAYERS = {"attention", "full_attention", "sliding_attention"}


class PackingTrial:
    """Compares the packed path's logits with the stock model's, on two short sequences."""

    def __init__(self, model: PreTrainedModel, context: int) -> None:
        self._model = model
        self._context = context
        self.cache = KVCache(blocks=len(_LENGTHS), block_size=max(_LENGTHS))
        self.windows: list[int | None] = []
        choose = random.Random(0).choices
        vocabulary = range(model.config.get_text_config().vocab_size)
        self._prompts = [choose(vocabulary, k=length) for length in _LENGTHS]
        self._expected = [
            model(input_ids=torch.tensor([prompt], device=model.device), use_cache=False).logits[0]
            for prompt in self._prompts
        ]

    def switch_model(self) -> str | None:
        """Switch the model to our attention, or leave it as it was and return the reason."""
        if problem := self._problem_in_config():
            return problem
        stock = self._model.config._attn_implementation
        self._model.set_attn_implementation(IMPLEMENTATION)
        if problem := self.problem_in_run(stock_decoder(self._model)):
            self._model.set_attn_implementation(stock)
        return problem

    def problem_in_run(self, decoder: Decoder) -> str | None:
        """Run the decoder on packed input. Return why it is not exact, or None if it is."""
        runner = PackedRunner(decoder, self.cache, self._model.device)
        sequences = [
            Sequence(Submit(prompt, max_tokens=1, score_from=1)) for prompt in self._prompts
        ]
        for block, sequence in enumerate(sequences):
            sequence.blocks = [block]
        try:
            prefilled = runner.run([Chunk.of(s, 0, len(s.tokens) - 1) for s in sequences])
            decoded = runner.run([Chunk.of(s, len(s.tokens) - 1, len(s.tokens)) for s in sequences])
        except Exception as error:  # Whatever a model does with input that it did not expect.
            return f"it fails on packed input ({first_line(error)})"
        self.windows = runner.windows
        if self._has_window() and not any(self.windows):
            return "it keeps its sliding window in a mask"
        actual = torch.cat([prefilled, decoded]).float()
        expected = torch.cat([e[:-1] for e in self._expected] + [e[-1:] for e in self._expected])
        tolerance = 1e-4 if self._model.dtype == torch.float32 else 0.1
        if actual.shape != expected.shape or not (
            (actual - expected).norm() <= tolerance * expected.float().norm()
        ):
            return "its logits differ when sequences are packed"
        return None

    def _problem_in_config(self) -> str | None:
        """Return a reason against packing that a short trial would not show, or None."""
        config = self._model.config.get_text_config()
        if others := set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS:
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
