"""Plugs `steering` into vLLM's model runner."""

from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)

from corral.workers.engines.vllm.steering import Steer, SteeringFactory


class SteeringProcessor(LogitsProcessor):  # type: ignore[misc]
    """A logits processor that applies each steered request's `Steer`."""

    def __init__(self, vllm_config: Any, req_states: LogitsProcRequestState) -> None:
        self._steering = SteeringFactory(req_states.vocab_size)
        self._requests = req_states
        self._steers: dict[int, Steer | None] = {}

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._steers[req_idx] = self._steering.steer_for(sampling_params.extra_args)
        return self._steers[req_idx] is not None

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        """Overwrite the steered requests' rows. Without speculative decoding, each has one."""
        slots: list[int] = ctx.idx_mapping_np.tolist()
        if not any(map(self._steers.get, slots)):
            return logits
        # Reading this waits for the device, so the last step's tokens are in place.
        positions: list[int] = ctx.pos.tolist()
        for row, slot, position in zip(logits, slots, positions, strict=True):
            if steer := self._steers.get(slot):
                start = int(self._requests.prompt_len.np[slot])
                steer(self._requests.all_token_ids.gpu[slot, start : position + 1].tolist(), row)
        return logits
