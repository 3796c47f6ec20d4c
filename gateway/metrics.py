"""The gateway's figures for Prometheus. Every label has a bounded set of values."""

import os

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


class Metrics:
    """The counters and histograms of one gateway, exposed together with the given gauges."""

    def __init__(self, gauges: Collector) -> None:
        disable_created_metrics()
        own = self._exposed = CollectorRegistry()
        self.requests = Counter(
            "corral_requests",
            "Requests; 499 is a client that left.",
            ["route", "status"],
            registry=own,
        )
        self.errors = Counter(
            "corral_errors", "Failed requests, streams included.", ["code"], registry=own
        )
        self.tokens = Counter(
            "corral_tokens",
            "Tokens: prompt, cached (of the prompt) or completion.",
            ["model", "kind"],
            registry=own,
        )
        self.resumes = Counter("corral_resumes", "Streams moved to another worker.", registry=own)
        self.first_token = Histogram(
            "corral_time_to_first_token_seconds",
            "From a request's arrival.",
            ["model"],
            buckets=_SECONDS,
            registry=own,
        )
        self.between_tokens = Histogram(
            "corral_time_between_tokens_seconds",
            "Between a request's events.",
            ["model"],
            buckets=_SECONDS,
            registry=own,
        )
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            self._exposed = CollectorRegistry()
            MultiProcessCollector(self._exposed)
        self._exposed.register(gauges)

    def exposition(self) -> bytes:
        """Return all metrics in Prometheus' text format."""
        return generate_latest(self._exposed)
