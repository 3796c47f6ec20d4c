"""Does a worker's slow imports before its model is known."""

import ctypes
import gc
import importlib
import os
from collections.abc import Callable, Iterable
from typing import Literal

from corral.workers.engines.hub_kernels import block_hub_kernels

Part = Literal["torch", "generation", "pooling", "speech"]
"""What every worker with weights imports, or one part of the HF engine."""

# vLLM is not among them, because importing it may look at the GPUs, which are not yet chosen.
_MODULES: dict[Part, tuple[str, ...]] = {
    "torch": (
        "corral.model.reading",
        "corral.workers.worker",
        "corral.model.tokenizer_loading",
        "corral.workers.engines.device",
        # httpx and uvicorn put these off until their first use.
        "httpcore",
        "uvicorn.protocols.websockets.auto",
    ),
    # One architecture brings what all of them share.
    "generation": ("corral.workers.engines.hf.engine", "transformers.models.llama.modeling_llama"),
    "pooling": ("corral.workers.engines.hf.pooling",),
    "speech": (
        "corral.workers.engines.hf.speech.engine",
        "transformers.models.whisper.modeling_whisper",
    ),
}
_CUDA_DRIVER = "libcuda.so.1"
_CUDA_ERROR_NOT_INITIALIZED = 3


def preload(parts: Iterable[str], *, trust_remote_code: bool, until: Callable[[], bool]) -> None:
    """Import the modules of these parts, or as many as there is time for."""
    if not trust_remote_code:
        block_hub_kernels()  # transformers decides on import whether it may fetch them.
    wanted = {"torch", *parts}
    for part, modules in _MODULES.items():
        for module in modules:
            if part in wanted and not until():
                importlib.import_module(module)
    gc.freeze()  # Or collections would walk all of that again while the model loads.


def has_initialized_cuda() -> bool:
    """Return whether CUDA has read `CUDA_VISIBLE_DEVICES`, which it does only once.

    torch cannot tell: even `is_available` initializes the driver, and so may any other library.
    """
    try:
        driver = ctypes.CDLL(_CUDA_DRIVER, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    code: int = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return code != _CUDA_ERROR_NOT_INITIALIZED
