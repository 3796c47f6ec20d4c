"""Tells the modules of a model that work on text from those of its vision part."""

from typing import Any

from torch import nn


def text_modules(model: Any) -> set[nn.Module]:
    """Return the modules that the engine runs for each token, and so may replace or adapt."""
    if model.config.get_text_config() is model.config:
        return set(model.modules())
    return {*model.get_decoder().modules(), model.get_output_embeddings()}


def drop_vision(model: Any) -> None:
    """Empty all modules that do not work on text."""
    for_text = text_modules(model)
    for parent in list(model.modules()):
        if parent not in for_text and not for_text.isdisjoint(parent.modules()):
            for name, child in parent.named_children():
                if for_text.isdisjoint(child.modules()):
                    setattr(parent, name, nn.Module())
