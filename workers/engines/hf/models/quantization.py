"""Prepares to load a checkpoint whose weights are stored quantized."""

import logging
from typing import Any

import torch
from transformers.quantizers.auto import AutoHfQuantizer

from corral.errors import SetupError, first_line
from corral.model.checkpoint import Checkpoint

log = logging.getLogger(__name__)

# Their kernels are for a GPU, and come from the hub. Without those, the weights are expanded.
_EXPANDABLE = ("fp8", "mxfp8", "mxfp4")


def prepare_quantization(
    checkpoint: Checkpoint, config: Any, device: torch.device, *, trust_remote_code: bool
) -> Any:
    """Return the config's quantization as it will be loaded on the device, or None if it has none.

    Refuse a method that is unknown, or that needs a package or a device which is not here.
    """
    stated = stated_quantization(config)
    if not stated:
        return None
    method = stated.get("quant_method")
    problem = f"{checkpoint.model} is quantized with {method or 'an unnamed method'}"
    remedy = "Try --engine vllm, or pass --trust-remote-code to download and run them."
    # transformers looks at the machine, and not at the chosen device.
    if method in _EXPANDABLE and device.type != "cuda":
        stated["dequantize"] = True
    elif method in _EXPANDABLE and not trust_remote_code:
        stated["dequantize"] = True
        log.warning(
            "%s, and is expanded, as its kernels are code from the hub. %s", problem, remedy
        )
    try:
        # For an unknown method, loading would only warn, and take the numbers as they are stored.
        quantizer = AutoHfQuantizer.from_config(dict(stated), pre_quantized=True)
        quantizer.validate_environment(device_map={"": device}, weights_only=True)
    except ImportError as error:
        if "pip install kernels" in str(error) and not trust_remote_code:
            raise SetupError(f"{problem}, whose kernels are code from the hub. {remedy}") from error
        raise SetupError(f"{problem}, and a package is missing. {first_line(error)}") from error
    except Exception as error:  # Each method has checks of its own.
        reason = first_line(error).partition(" - supported types")[0].rstrip(".")
        raise SetupError(
            f"{problem}, which the hf engine cannot load on {device}: {reason}. "
            "Try --engine vllm, or the model's unquantized checkpoint."
        ) from error
    return quantizer.quantization_config


def stated_quantization(config: Any) -> Any:
    """Return the dict in which a config states its quantization, or None."""
    return getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )


def stays_quantized(quantization: Any) -> bool:
    """Return whether the weights take about as much memory as their files do."""
    return (
        quantization is not None
        and not getattr(quantization, "dequantize", False)
        # This one expands its weights in the first forward pass.
        and quantization.quant_method != "compressed-tensors"
    )
