"""The two ways to compute a step's logits: packed over our cache, or through the model's own."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from corral.workers.engines.hf.lora.layers import AdaptedLayers
from corral.workers.engines.hf.models.recurrence import StateCache
from corral.workers.engines.hf.runner.batch import Batch, KVCache
from corral.workers.engines.hf.scheduling.sequence import Chunk
from corral.workers.engines.hf.vision.prompt import PromptImages, join_positions
from corral.workers.engines.hf.vision.rows import ImageRows


class Runner(Protocol):
    """Computes the logits of one step."""

    def run(self, chunks: list[Chunk]) -> Tensor:
        """Return a row of logits for each of each chunk's `logit_positions`, in order."""


Decoder = Callable[[Batch, Tensor], Tensor]
"""Returns the logits of the given rows of a batch."""


def stock_decoder(model: PreTrainedModel) -> Decoder:
    """Return a decoder that calls the model's own layers, which must use our attention."""

    def decode(batch: Batch, rows: Tensor) -> Tensor:
        with batch.images.given_to(model):
            logits: Tensor = model(
                input_ids=batch.token_ids,
                position_ids=batch.positions,
                use_cache=False,
                logits_to_keep=rows,
                corral_batch=batch,
            ).logits[0]
        return logits

    return decode


class PackedRunner:
    """Runs all chunks of a step in one forward pass."""

    def __init__(
        self,
        decoder: Decoder,
        cache: KVCache,
        states: StateCache,
        device: torch.device,
        layers: AdaptedLayers | None = None,
    ) -> None:
        self._decoder = decoder
        self._cache, self._states = cache, states
        self._device = device
        self._layers = layers
        self.windows: list[int | None] = []

    def run(self, chunks: list[Chunk]) -> Tensor:
        batch = self._batch = Batch(chunks, self._cache, self._states, self._device)
        if self._layers:
            batch.lora = self._layers.select(batch.adapter_rows)
        logits = self._decoder(batch, torch.tensor(batch.logit_rows or [0], device=self._device))
        self.windows = batch.windows
        return logits[: len(batch.logit_rows)]

    def keep(self, chunk: Chunk, count: int) -> None:
        """Keep the first `count` tokens of a chunk with a draft, after it has run."""
        # The keys and values of the other tokens are simply written over.
        if self._states.bytes_per_slot:
            self._batch.recurrent.keep(chunk, count)


class StockRunner:
    """Runs one sequence at a time, fed as `generate` feeds it, so any architecture is exact.

    A stock cache cannot take a token back, so its chunks must have no drafts.
    """

    def __init__(self, model: PreTrainedModel, layers: AdaptedLayers) -> None:
        self._model = model
        self._layers = layers
        self._trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def run(self, chunks: list[Chunk]) -> Tensor:
        rows = [row for chunk in chunks for row in self._run_chunk(chunk)]
        return torch.stack(rows) if rows else torch.empty(0, 0)

    def _run_chunk(self, chunk: Chunk) -> list[Tensor]:
        """Return a chunk's rows of logits, computed with the model's own cache.

        Recurrent layers take many tokens only from a blank state, and single ones after that. So a
        prompt is put off until its logits are needed, and then runs whole.
        """
        sequence, wanted = chunk.sequence, chunk.logit_positions
        if not wanted:
            return []
        fed, cache = sequence.stock_cache or (0, {})
        rows: list[Tensor] = []
        while fed < chunk.end:
            end = fed + 1 if fed else chunk.end
            keep = max(end - max(wanted[0], fed), 1)
            self._layers.select([(sequence.submit.adapter, range(end - fed))])
            with ImageRows([(sequence.images, fed, end, 0)]).given_to(self._model):
                inputs = cache | self._image_inputs(sequence.images, fed, end)
                logits, cache = self._forward(sequence.tokens[fed:end], inputs, keep)
            rows += [logits[at - end] for at in wanted if fed <= at < end]
            fed = end
        sequence.stock_cache = fed, cache
        return rows

    def _image_inputs(self, images: PromptImages, start: int, end: int) -> dict[str, Tensor]:
        """Return what tells the stock model the positions of these tokens, and their mask."""
        inputs = {}
        if len(positions := images.positions(start, end)) > 1:
            inputs["position_ids"] = join_positions([positions])
        for image, place, own in images.within(start, end):
            for name, types in image.token_types.items():
                inputs.setdefault(name, np.zeros((1, end - start), np.int64))[0, place] = types[own]
        return {name: torch.from_numpy(row).to(self._model.device) for name, row in inputs.items()}

    def _forward(
        self, tokens: list[int], inputs: dict[str, Any], keep: int
    ) -> tuple[Tensor, dict[str, Any]]:
        output = self._model(
            input_ids=torch.tensor([tokens], device=self._model.device),
            use_cache=True,
            **inputs,
            **({"logits_to_keep": keep} if self._trims_logits else {}),
        )
        # Its name differs between architectures and between versions of transformers.
        for name in ("cache", "past_key_values", "cache_params", "state"):
            if name in output:
                return output.logits[0], {name: output[name]}
        raise ValueError(f"{type(self._model).__name__} returns no cache")
