"""Plugs `steering` into vLLM's first model runner, which 0.32 uses where there is no Triton."""

from typing import Any

from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from corral.workers.engines.vllm.steering import Steer, SteeringFactory


class SteeringProcessor(AdapterLogitsProcessor):  # type: ignore[misc]
    """A logits processor that applies each steered request's `Steer`."""

    def __init__(self, vllm_config: Any, device: Any, is_pin_memory: bool) -> None:
        super().__init__(vllm_config, device, is_pin_memory)
        self._steering = SteeringFactory(vllm_config.model_config.get_vocab_size())

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Steer | None:
        return self._steering.steer_for(params.extra_args)
