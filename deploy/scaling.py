"""How many replicas a model has, and which must fit at once, under `corral serve` and on Ray."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from corral.deploy.sections import Autoscaling

T = TypeVar("T")


def replicas_for(sequences: float, target_requests: float) -> int:
    """Return how many replicas these running and waiting sequences need."""
    return math.ceil(sequences / target_requests)


def must_fit(parts: Sequence[T], fewest: Callable[[T], int]) -> Iterator[list[tuple[T, int]]]:
    """Yield each set of replicas that must fit at once, as pairs of a part and a replica's index.

    Models on demand can take turns, but each must fit beside those that always run.
    """
    always = [(part, index) for part in parts for index in range(fewest(part))]
    yield always
    for part in parts:
        if not fewest(part):
            yield [*always, (part, 0)]


class Autoscaler:
    """Follows a model's sequences, once they have called for more or fewer workers for a while.

    On Ray, Serve applies the same delays.
    """

    def __init__(self) -> None:
        self._direction = 0
        self._since = 0.0

    def decide(self, scaling: Autoscaling, workers: int, sequences: int, now: float) -> int:
        """Return the number of workers to have now. The first one is started without delay."""
        wanted = scaling.clamp(replicas_for(sequences, scaling.target_requests))
        direction = (wanted > workers) - (wanted < workers)
        if direction != self._direction:
            self._direction, self._since = direction, now
        delay = scaling.upscale_seconds if direction > 0 else scaling.downscale_seconds
        if now - self._since >= delay:
            self._since = now
            # The last worker gets a delay of its own, in which no sequence at all may come.
            return max(wanted, 1) if workers > 1 else wanted
        return scaling.clamp(max(workers, 1) if sequences else workers)
