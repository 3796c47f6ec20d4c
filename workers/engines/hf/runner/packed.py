"""Computes a step's logits in one forward pass, over our own cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from corral.workers.engines.hf.attention.interface import Backend, KVCache
from corral.workers.engines.hf.lora.layers import AdaptedLayers
from corral.workers.engines.hf.models.recurrence import StateCache
from corral.workers.engines.hf.runner.batch import Decoder, ForwardBatch, upload_arrays
from corral.workers.engines.hf.scheduling.plan import StepPlan, pad


class Runner(Protocol):
    """Computes the logits of steps."""

    def run(self, plan: StepPlan, previous: Tensor | None = None) -> Tensor:
        """Queue a step, and return its logits, which are valid until the next step is queued.

        `previous` has the tokens that the step before chooses.
        """

    def keep(self, counts: Mapping[int, int]) -> None:
        """Keep only this many tokens of each of the last step's chunks that have a draft."""


@dataclass(eq=False)
class PackedRunner:
    """Runs all chunks of a step together, as one row of tokens."""

    decoder: Decoder
    backend: Backend
    cache: KVCache
    states: StateCache
    device: torch.device
    layers: AdaptedLayers | None = None

    def run(self, plan: StepPlan, previous: Tensor | None = None) -> Tensor:
        return self.decoder(self.prepare(plan, previous))[: len(plan.logit_rows)]

    def keep(self, counts: Mapping[int, int]) -> None:
        # The keys and values of the other tokens are simply written over.
        if counts and self.states.bytes_per_slot:
            for number, count in counts.items():
                self.batch.recurrent.keep(number, count)

    def prepare(
        self, plan: StepPlan, previous: Tensor | None = None, buffer: Tensor | None = None
    ) -> ForwardBatch:
        """Put a step on the device, in `buffer` if one is given."""
        arrays = {
            "token_ids": plan.token_ids,
            "position_ids": plan.position_ids,
            "slots": plan.slots,
            # A model gives at least one row of logits.
            "logit_rows": pad(plan.logit_rows, max(len(plan.logit_rows), 1)),
            # From the backend's last array on, padded steps of one size differ in their sizes.
            **self.backend.index(plan),
            "pending_rows": plan.pending_rows,
            "pending_choices": plan.pending_choices,
        }
        uploaded = upload_arrays(arrays, self.device, buffer)
        if previous is not None and len(plan.pending_rows):
            chosen = previous.index_select(0, uploaded["pending_choices"])
            uploaded["token_ids"].index_copy_(0, uploaded["pending_rows"], chosen)

        attend = self.backend.prepare(plan, uploaded)
        self.batch = ForwardBatch(plan, uploaded, attend, self.cache, self.states)
        if self.layers:
            adapted = ((adapter, plan.rows(number)) for number, adapter in plan.adapters.items())
            self.batch.lora = self.layers.select(adapted, plan.logit_rows)
        return self.batch
