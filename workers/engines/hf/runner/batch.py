"""A step on the device: how its arrays get there in one copy, and how a model's layers see it."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from corral.workers.engines.hf.attention.interface import Attend, AttentionLayer, KVCache
from corral.workers.engines.hf.lora.products import LoraBatch
from corral.workers.engines.hf.models.recurrence import RecurrentBatch, StateCache
from corral.workers.engines.hf.scheduling.plan import StepPlan
from corral.workers.engines.hf.vision.prompt import Ints
from corral.workers.engines.hf.vision.rows import ImageRows

# In numbers of 8 bytes. Triton compiles a kernel again for a pointer that is not aligned to 16.
_ALIGNMENT = 2


class ForwardBatch:
    """One step's tokens, packed into a single row, with the caches that they read and write."""

    def __init__(
        self,
        plan: StepPlan,
        uploaded: Mapping[str, Tensor],
        attend: Attend,
        cache: KVCache,
        states: StateCache,
    ) -> None:
        self.plan = plan
        self.token_ids = uploaded["token_ids"]
        self.position_ids = uploaded["position_ids"]
        self.slots = uploaded["slots"]
        self.logit_rows = uploaded["logit_rows"]
        self.attend = attend
        self.cache = cache
        self._states = states
        self.images = ImageRows(
            (images, *plan.span(number), plan.rows(number).start)
            for number, images in plan.images.items()
        )
        self.lora: LoraBatch | None = None
        self.layers: list[AttentionLayer] = []
        """The stock layers that have attended so far in this pass."""

    @functools.cached_property
    def recurrent(self) -> RecurrentBatch:
        return RecurrentBatch(self.plan, self._states, self.token_ids.device)

    def store(self, number: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Write a layer's new keys and values to their slots, and return its whole cache."""
        keys, values = self.cache.layer(number, key, value)
        return keys.index_copy_(0, self.slots, key), values.index_copy_(0, self.slots, value)


Decoder = Callable[[ForwardBatch], Tensor]
"""Returns the logits of a batch's `logit_rows`."""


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
