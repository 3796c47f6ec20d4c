"""Tells the modules of a model that work on text from those of its vision part."""

from typing import Any

from torch import nn


def text_modules(model: Any) -> set[nn.Module]:
    """Return the modules that the engine runs for each token, and so may replace or adapt."""
    if model.config.get_text_config() is model.config:
        return set(model.modules())
    return {*model.get_decoder().modules(), model.get_output_embeddings()}
