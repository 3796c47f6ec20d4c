"""Plugs `steering` into vLLM's model runner."""

import copy
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)

from corral.workers.engines.vllm.steering import Steering, steer


class SteeringProcessor(LogitsProcessor):  # type: ignore[misc]
    """A logits processor that chooses the tokens of steered requests."""

    def __init__(self, vllm_config: Any, req_states: LogitsProcRequestState) -> None:
        self._tokens = req_states.all_token_ids
        self._speculates = bool(vllm_config.speculative_config)
        self._by_slot: dict[int, Steering | None] = {}

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._by_slot[req_idx] = Steering.of(sampling_params)
        return self._by_slot[req_idx] is not None

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        slots = ctx.idx_mapping_np.tolist()
        if any(map(self._by_slot.get, slots)):
            steer(logits, self._with_drafts(ctx) if self._speculates else self._one_each(ctx))
        return logits

    def _one_each(self, ctx: LogitsContext) -> dict[int, Steering]:
        """Without speculative decoding, each request has one row, and the host knows its length."""
        steered = {}
        for row, slot in enumerate(ctx.idx_mapping_np.tolist()):
            if steering := self._by_slot.get(slot):
                steering.tokens = self._tokens.gpu[slot, : ctx.seq_lens_upper_bound_np[row]]
                steered[row] = steering
        return steered

    def _with_drafts(self, ctx: LogitsContext) -> dict[int, Steering]:
        """A request also has a row after each drafted token. Only the device knows their places."""
        layout = torch.stack([ctx.expanded_idx_mapping, ctx.expanded_local_pos, ctx.pos], dim=1)
        steered = {}
        for row, (slot, drafted, position) in enumerate(layout.tolist()):
            if steering := self._by_slot.get(slot):
                committed = self._tokens.gpu[slot, : position - drafted]
                fed = ctx.input_ids[row - drafted : row + 1].clamp(min=0)  # -1 pads a draft.
                steered[row] = copy.copy(steering)
                steered[row].tokens = torch.cat([committed, fed])
        return steered
