"""Moves values to and from a device without waiting for the work that it has queued."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return a list, an array or a tensor as a tensor on the device."""
    if isinstance(values, list):
        values = np.array(values)  # Several times as quick as torch at this.
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Download:
    """A copy to the host, which waits only for the work that was queued before it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._copy
