"""Finds the linear layers of a model that an adapter can change, and where each is computed."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from corral.model.lora import Matrix, short_name
from corral.workers.engines.hf.models.modules import text_modules
from corral.workers.engines.hf.models.projection import Projection

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Target:
    """One of the stock model's linear layers, as the engine runs it."""

    module: nn.Module
    """The layer itself, or the projection that has replaced it and perhaps others."""
    shape: tuple[int, int]
    """Outputs and inputs."""
    first_column: int
    """Where its outputs start among the module's."""
    order: Tensor | slice
    """How the module has reordered them."""


@contextlib.contextmanager
def watching_linears(model: Any) -> Iterator[dict[nn.Module, str]]:
    """Yield the name of each linear layer, and drop those that do not get a row for each token.

    That shows when the model runs, within the block. For other layers, such as experts, nothing
    tells which sequence a row belongs to.
    """
    for_text = text_modules(model)
    names = {
        module: short_name(name)
        for name, module in model.named_modules()
        if _shape(module) and ".experts." not in name and module in for_text
    }
    tokens = 0

    def count_tokens(_module: nn.Module, _arguments: Any, keywords: dict[str, Any]) -> None:
        nonlocal tokens
        tokens = keywords["input_ids"].numel()

    def check_rows(module: nn.Module, arguments: tuple[Any, ...], output: object) -> None:
        if not (
            len(arguments) == 1
            and isinstance(output, Tensor)
            and output.dtype == arguments[0].dtype
            and output.shape[:-1].numel() == tokens
        ):
            names.pop(module, None)

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(count_tokens, with_kwargs=True))
        for module in names:
            hooks.enter_context(module.register_forward_hook(check_rows))
        yield names


def find_targets(names: dict[nn.Module, str], projections: list[Projection]) -> dict[str, Target]:
    """Return the layers by name. The projections that replace some must not be packed yet."""
    places: dict[nn.Module, tuple[nn.Module, int, Tensor | slice]] = {
        linear: (projection, first_column, order)
        for projection in projections
        for linear, first_column, order in projection.parts()
    }
    targets = {}
    for linear, name in names.items():
        module, first_column, order = places.get(linear, (linear, 0, slice(None)))
        if shape := _shape(linear):
            targets[name] = Target(module, shape, first_column, order)
    return targets


def as_tensor(matrix: Matrix) -> Tensor:
    return torch.from_numpy(matrix.bits).view(DTYPES[matrix.dtype])


def _shape(module: nn.Module) -> tuple[int, int] | None:
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    # Not by class: each quantization library has its own.
    outputs, inputs = (getattr(module, name, None) for name in ("out_features", "in_features"))
    return (outputs, inputs) if isinstance(outputs, int) and isinstance(inputs, int) else None
