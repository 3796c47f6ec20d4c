"""Decides how many workers a model of `corral serve` should have."""

import math

from corral.deploy.sections import Autoscaling


class Autoscaler:
    """Follows a model's sequences, once they have called for more or fewer workers for a while."""

    def __init__(self) -> None:
        self._direction = 0
        self._since = 0.0

    def decide(self, scaling: Autoscaling, workers: int, sequences: int, now: float) -> int:
        """Return the number of workers to have now. The first one is started without delay."""
        wanted = min(max(math.ceil(sequences / scaling.target_requests), scaling.min), scaling.max)
        direction = (wanted > workers) - (wanted < workers)
        if direction != self._direction:
            self._direction, self._since = direction, now
        delay = scaling.upscale_seconds if direction > 0 else scaling.downscale_seconds
        if now - self._since >= delay:
            self._since = now
            # The last worker gets a delay of its own, in which no sequence at all may come.
            return max(wanted, 1) if workers > 1 else wanted
        return min(max(workers, scaling.min, bool(sequences)), scaling.max)
