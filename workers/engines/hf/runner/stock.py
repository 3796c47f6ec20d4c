"""Runs a model that cannot be packed, through its own cache."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from corral.workers.engines.hf.lora.layers import AdaptedLayers
from corral.workers.engines.hf.scheduling.plan import StepPlan
from corral.workers.engines.hf.vision.prompt import PromptImages, join_positions
from corral.workers.engines.hf.vision.rows import ImageRows


@dataclass
class _Progress:
    """The tokens that a sequence has been given, and the model's cache of the first `fed`."""

    tokens: list[int] = field(default_factory=list)
    fed: int = 0
    cache: dict[str, Any] = field(default_factory=dict)


class StockRunner:
    """Runs one sequence at a time, fed as `generate` feeds it, so any architecture is exact.

    A stock cache cannot take a token back, and its tokens come from the host. So a plan must have
    no draft, and no token that is pending.
    """

    def __init__(self, model: PreTrainedModel, layers: AdaptedLayers) -> None:
        self._model = model
        self._layers = layers
        self._trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._progress: dict[int, _Progress] = {}

    def run(self, plan: StepPlan, previous: Tensor | None = None) -> Tensor:
        for sequence_id in plan.released_ids:
            self._progress.pop(sequence_id, None)
        rows = []
        for number in range(len(plan.counts)):
            rows += self._run_chunk(plan, number)
        return torch.stack(rows) if rows else torch.empty(0, 0)

    def keep(self, counts: Mapping[int, int]) -> None:
        """Do nothing: there are no drafts."""

    def _run_chunk(self, plan: StepPlan, number: int) -> list[Tensor]:
        """Return a chunk's rows of logits, computed with the model's own cache.

        Recurrent layers take many tokens only from a blank state, and single ones after that. So a
        prompt is put off until its logits are needed, and then runs whole.
        """
        progress = self._progress.setdefault(plan.sequence_ids[number], _Progress())
        own_rows = plan.rows(number)
        progress.tokens += plan.token_ids[own_rows].tolist()
        wanted = plan.positions[np.intersect1d(plan.logit_rows, own_rows)].tolist()
        images = plan.images.get(number, PromptImages())
        rows: list[Tensor] = []
        while wanted and progress.fed < len(progress.tokens):
            start = progress.fed
            end = start + 1 if start else len(progress.tokens)
            keep = max(end - max(wanted[0], start), 1)
            self._layers.select([(plan.adapters.get(number), range(end - start))])
            with ImageRows([(images, start, end, 0)]).given_to(self._model):
                inputs = progress.cache | self._image_inputs(images, start, end)
                logits, progress.cache = self._forward(progress.tokens[start:end], inputs, keep)
            rows += [logits[at - end] for at in wanted if start <= at < end]
            progress.fed = end
        return rows

    def _image_inputs(self, images: PromptImages, start: int, end: int) -> dict[str, Tensor]:
        """Return what tells the stock model the positions of these tokens, and their mask."""
        inputs = {}
        positions = images.positions(start, end)
        if len(positions) > 1:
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
