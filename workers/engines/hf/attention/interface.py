"""What every attention backend offers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from corral.workers.engines.hf.scheduling.plan import StepPlan
from corral.workers.engines.hf.vision.prompt import Ints


class AttentionLayer(NamedTuple):
    """How one layer of a model attends."""

    heads: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each head, the score of a key that has no value."""


Attend = Callable[[Tensor, Tensor, Tensor, AttentionLayer], Tensor]
"""Takes a step's queries as [tokens, heads, size], and a layer's cached keys and values."""


class Backend(Protocol):
    """Computes causal attention over the paged cache, which already holds the step's own keys."""

    def index(self, plan: StepPlan) -> dict[str, Ints]:
        """Return the arrays that it needs on the device. They go up with the step's tokens."""

    def prepare(self, plan: StepPlan, uploaded: Mapping[str, Tensor]) -> Attend:
        """Return the function that attends for each layer of this step."""
