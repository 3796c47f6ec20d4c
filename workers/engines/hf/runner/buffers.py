"""Takes a step's arrays to the device in one copy."""

from collections.abc import Mapping

import torch
from torch import Tensor

from corral.workers.engines.hf.vision.prompt import Ints

# In numbers of 8 bytes. Triton compiles a kernel again for a pointer that is not aligned to 16.
_ALIGNMENT = 2


def upload_arrays(
    arrays: Mapping[str, Ints], device: torch.device, buffer: Tensor | None = None
) -> dict[str, Tensor]:
    """Return the arrays on the device, one after another in `buffer` or in new memory.

    In a buffer, an array's address depends only on the sizes of those before it.
    """
    places, size = {}, 0
    for name, values in arrays.items():
        places[name] = slice(size, size + values.size)
        size += values.size + -values.size % _ALIGNMENT

    # torch reuses pinned memory only once the copy from it is done.
    staged = torch.empty(size, dtype=torch.int64, pin_memory=device.type == "cuda")
    on_host = staged.numpy()
    for name, values in arrays.items():
        on_host[places[name]] = values.ravel()

    if buffer is None:
        buffer = staged.to(device, non_blocking=device.type == "cuda")
    else:
        buffer[:size].copy_(staged, non_blocking=True)
    return {name: buffer[places[name]].view(values.shape) for name, values in arrays.items()}
