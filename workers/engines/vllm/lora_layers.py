"""Tells, from inside vLLM's workers, which layers of the model an adapter would reach."""

import contextlib
from typing import Any

from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.model_executor.layers.linear import LinearBase


class LoraLayers:
    """vLLM adds this class's methods to each of its workers."""

    def corral_lora_shapes(self: Any, names: list[str]) -> dict[str, list[int]]:
        """Return the outputs and inputs of those of an adapter's layers that this worker has.

        A count is 0 where it is not known.
        """
        model = self.get_model()
        shapes = _shapes(model.lora_manager)
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        renames = mapper and mapper.get_rename_mapper()
        found = {}
        for name in names:
            with contextlib.suppress(ValueError, KeyError):  # The model has no such layer.
                module = parse_fine_tuned_lora_name(f"{name}.lora_A.weight", renames)[0]
                found[name] = shapes[module]
        return found


def _shapes(manager: Any) -> dict[str, list[int]]:
    shapes = {}
    for name, module in manager.modules.items():
        linear = getattr(module, "base_layer", None)
        if isinstance(linear, LinearBase):
            # vLLM joins layers such as Q, K and V, which an adapter names one by one.
            parts = manager.packed_modules.get(name, [name])
            outputs = getattr(linear, "output_sizes", []) if parts[1:] else [linear.output_size]
            if len(outputs) != len(parts) or linear.tp_size > 1:  # Ranks may repeat heads.
                outputs = [0] * len(parts)
            for part, count in zip(parts, outputs, strict=True):
                shapes[part] = [count, linear.input_size]
    return shapes
