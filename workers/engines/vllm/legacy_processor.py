"""Plugs `steering` into vLLM's first model runner, which 0.32 uses where there is no Triton."""

from typing import Any

from torch import Tensor
from vllm.v1.sample.logits_processor import LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from corral.workers.engines.vllm.steering import Steering, steer

_Request = tuple[Steering, list[int], list[int]]
"""With its prompt, and the list to which vLLM appends its output."""


class SteeringProcessor(LogitsProcessor):  # type: ignore[misc]
    """A logits processor that chooses the tokens of steered requests."""

    def __init__(self, vllm_config: Any, device: Any, is_pin_memory: bool) -> None:
        self._by_row: dict[int, _Request] = {}

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        process_dict_updates(self._by_row, batch_update, _new_request)

    def apply(self, logits: Tensor) -> Tensor:
        steered = {}
        for row, (steering, prompt, output) in self._by_row.items():
            steering.tokens = prompt + output
            steered[row] = steering
        steer(logits, steered)
        return logits


def _new_request(sampling_params: Any, prompt: list[int], output: list[int]) -> _Request | None:
    steering = Steering.of(sampling_params)
    return (steering, prompt, output) if steering else None
