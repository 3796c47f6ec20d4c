"""Plugs `steering` into vLLM's model runner."""

from typing import Any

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
        self._by_slot: dict[int, Steering | None] = {}

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._by_slot[req_idx] = Steering.of(sampling_params)
        return self._by_slot[req_idx] is not None

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        """Without speculative decoding, each request has one row, and the host knows its length."""
        steered = {}
        for row, slot in enumerate(ctx.idx_mapping_np.tolist()):
            if steering := self._by_slot.get(slot):
                steering.tokens = self._tokens.gpu[slot, : ctx.seq_lens_upper_bound_np[row]]
                steered[row] = steering
        steer(logits, steered)
        return logits
