"""Keeps transformers from running kernels that it would download from the hub.

It reaches for them from quantizers, from single models, and for the attention or the experts that a
config names. Its own switches each cover only some of those, but all need the `kernels` package.
"""

import os
import sys
from typing import Any

STOCK_IMPLEMENTATIONS = {"attn_implementation": None, "experts_implementation": None}
"""Arguments that override a config, which may name the kernels of its training run."""


def block_hub_kernels() -> None:
    """Make this process behave as if the `kernels` package were not installed."""
    os.environ["USE_HUB_KERNELS"] = "NO"  # For the processes that an engine starts.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    if utils := sys.modules.get("transformers.utils"):
        utils.is_kernels_available.cache_clear()


def use_stock_implementations(config: Any) -> None:
    """Clear the kernels that a loaded config and its parts name."""
    for name in STOCK_IMPLEMENTATIONS:
        setattr(config, f"_{name}", None)
