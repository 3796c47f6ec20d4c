"""A step on the device, as a model's layers see it."""

import functools
from collections.abc import Callable, Mapping

from torch import Tensor

from corral.workers.engines.hf.attention.cache import KVCache
from corral.workers.engines.hf.attention.interface import Attend, AttentionLayer
from corral.workers.engines.hf.lora.products import LoraBatch
from corral.workers.engines.hf.models.recurrence import RecurrentBatch, StateCache
from corral.workers.engines.hf.scheduling.plan import StepPlan
from corral.workers.engines.hf.vision.rows import ImageRows


class Batch:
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


Decoder = Callable[[Batch], Tensor]
"""Returns the logits of a batch's `logit_rows`."""
