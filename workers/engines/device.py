"""Chooses a model's device and precision, and measures free memory."""

import ctypes
import functools
import platform
from typing import NamedTuple

import torch

from corral.errors import SetupError
from corral.runtime.memory import available_bytes


class Card(NamedTuple):
    """What kernels and batch sizes are chosen by."""

    name: str
    memory: int
    processors: int
    shared_memory: int
    """The most that one program may use."""

    @property
    def has_large_shared_memory(self) -> bool:
        """Data centres' cards have 163 KiB or more, and the others 99."""
        return self.shared_memory >= 160 * 2**10


@functools.cache
def describe_card(device: torch.device) -> Card:
    """Describe a GPU, or else Triton's interpreter, which runs one program at a time."""
    if device.type != "cuda":
        return Card("interpreter", memory=0, processors=1, shared_memory=0)
    card = torch.cuda.get_device_properties(device)
    # Only NVIDIA's cards give more on request.
    shared_memory = getattr(card, "shared_memory_per_block_optin", 0)
    return Card(card.name, card.total_memory, card.multi_processor_count, shared_memory)


def choose_device(asked: str) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    name = {"auto": present[0], "cuda": "cuda:0"}.get(asked, asked)
    if name not in present:
        raise SetupError(f"--device {asked} is not here. This machine has: {', '.join(present)}.")
    return torch.device(name)


def choose_dtype(asked: str, device: torch.device, stored: torch.dtype | None) -> torch.dtype:
    """Return the dtype that was asked for, or for `auto`, one that is fast on the device."""
    if asked != "auto":
        dtype: torch.dtype = getattr(torch, asked)
        return dtype
    if device.type == "cpu":
        # Most CPUs only emulate 16-bit arithmetic, many times slower.
        return torch.float32
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        has_bfloat16 = torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.bfloat16 if has_bfloat16 and stored != torch.float16 else torch.float16


def choose_embedding_dtype(
    asked: str, device: torch.device, stored: torch.dtype | None
) -> torch.dtype:
    """Return the dtype that was asked for, or for `auto`, the stored one where that is fast.

    Float16 overflows in some models that were trained in another, and bfloat16 blurs a vector.
    """
    dtype = choose_dtype(asked, device, stored)
    return dtype if asked != "auto" or dtype == stored else torch.float32


def use_device(device: torch.device) -> None:
    """Prepare this thread to run a model on the device."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Or pinned memory would claim a context on the first GPU.
    # On an H100, torch prefers cuDNN, which plans anew for each shape. Ours change with every step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.allow_tf32 = False  # Or a float32 convolution would keep only 10 bits.


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_bytes()


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse.

    By default it returns large blocks to the system, and every layer would fault them in again.
    """
    trim_threshold, mmap_threshold = -1, -3
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(mmap_threshold, 32 * 2**20)
        libc.mallopt(trim_threshold, 256 * 2**20)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
