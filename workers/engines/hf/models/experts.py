"""A mixture's experts on a GPU, with nothing read back, so that a graph can replay them.

Of transformers' own ways, one reads each expert's count on most cards, and the other copies an
expert's weights for each of its tokens.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from corral.workers.engines.device import describe_card
from corral.workers.engines.hf.models.kernel_trial import check_rows, random_tensors
from corral.workers.engines.hf.models.matmul import expert_linear
from corral.workers.engines.hf.models.trial import Trial

IMPLEMENTATION = "corral_triton"


def has_plain_experts(model: Any) -> bool:
    """Return whether a model has experts that are only weights, behind transformers' interface."""
    is_quantized = getattr(model.config, "quantization_config", None)
    return not is_quantized and any(hasattr(each, "is_transposed") for each in model.modules())


def check_tiles(trial: Trial) -> None:
    """Raise unless each size of tile is right. The trial's few tokens reach only the smallest."""
    random = random_tensors(trial)
    weights, card = random(2, 144, 80), describe_card(trial.device)
    for rows in 65, 257:
        inputs = random(2, rows, 80)
        order = torch.arange(2 * rows, device=trial.device)
        bounds = torch.arange(3, device=trial.device) * rows
        expected = (inputs.float() @ weights.float().mT).flatten(0, 1)
        for layout in weights, weights.mT.contiguous().mT:
            actual = expert_linear(inputs.flatten(0, 1), layout, None, order, bounds, card)
            check_rows(actual, expected, "a product differs from torch's")


def _mix_experts(
    layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Return the weighted sum of each token's experts. transformers calls this."""
    device = hidden_states.device
    experts, order = top_k_index.flatten().sort()
    bounds = torch.searchsorted(experts, torch.arange(len(layer.down_proj) + 1, device=device))

    def project(inputs: Tensor, name: str) -> Tensor:
        weights = getattr(layer, name)
        biases = getattr(layer, f"{name}_bias") if layer.has_bias else None
        weights = weights.mT if layer.is_transposed else weights
        return expert_linear(inputs, weights, biases, order, bounds, describe_card(device))

    if layer.has_gate:
        inner = layer._apply_gate(project(hidden_states, "gate_up_proj"))
    else:
        inner = layer.act_fn(project(hidden_states, "up_proj"))
    outputs = project(inner, "down_proj")
    if getattr(layer, "has_post_expert_norm", False):
        outputs = layer.post_expert_norm(outputs)
    weighted = outputs.view(*top_k_weights.shape, -1) * top_k_weights[..., None]
    return weighted.sum(dim=1).to(hidden_states.dtype)


ExpertsInterface.register(IMPLEMENTATION, _mix_experts)
