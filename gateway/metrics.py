"""The gateway's figures for Prometheus. Every label has a bounded set of values."""

import itertools
import os
import time
from functools import partial

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 120)
_GAPS_AT_ONCE = 128


class Metrics:
    """The counters and histograms of one gateway."""

    def __init__(self) -> None:
        disable_created_metrics()
        own = self._exposed = CollectorRegistry()
        counter = partial(Counter, registry=own)
        histogram = partial(Histogram, labelnames=["model"], buckets=_SECONDS, registry=own)
        self.requests = counter(
            "corral_requests", "Requests; 499 is a client that left.", ["route", "status"]
        )
        self.errors = counter("corral_errors", "Failed requests, streams included.", ["code"])
        self.tokens = counter(
            "corral_tokens",
            "Tokens: prompt, cached (of the prompt) or completion.",
            ["model", "kind"],
        )
        self.resumes = counter("corral_resumes", "Streams moved to another worker.")
        self.fallbacks = counter(
            "corral_fallbacks", "Requests that a route's model passed on.", ["route", "model"]
        )
        self.first_token = histogram(
            "corral_time_to_first_token_seconds", "From a request's arrival."
        )
        self.between_tokens = histogram(
            "corral_time_between_tokens_seconds", "Between a request's events."
        )
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            self._exposed = CollectorRegistry()
            MultiProcessCollector(self._exposed)

    def expose(self, gauges: Collector) -> None:
        """Add gauges, which are read at each scrape."""
        self._exposed.register(gauges)

    def exposition(self) -> bytes:
        """Return all metrics in Prometheus' text format."""
        return generate_latest(self._exposed)


class GapTimer:
    """Times the gaps between a request's events, and reports them to a histogram in batches.

    Between two tokens the histogram's code is cold, and one observation takes twice as long.
    """

    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram
        self._times: list[float] = []

    def tick(self) -> None:
        self._times.append(time.monotonic())
        if len(self._times) > _GAPS_AT_ONCE:
            self.report()

    def report(self) -> None:
        for earlier, later in itertools.pairwise(self._times):
            self._histogram.observe(later - earlier)
        del self._times[:-1]
