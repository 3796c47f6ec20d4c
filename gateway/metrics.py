"""The gateway's figures for Prometheus. Every label has a bounded set of values."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from corral.gateway.fleet.fleet import Fleet

_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 120)


class BulkHistogram(Histogram):
    def observe_all(self, amounts: Iterable[float]) -> None:
        """One at a time, they would take an eighth of what a streamed token costs."""
        ordered, counted = sorted(amounts), 0
        self._sum.inc(sum(ordered))
        for bound, bucket in zip(self._upper_bounds, self._buckets, strict=True):
            if (within := bisect_right(ordered, bound)) > counted:
                bucket.inc(within - counted)
                counted = within


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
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
        self.between_tokens = BulkHistogram(
            "corral_time_between_tokens_seconds",
            "Between a request's events.",
            ["model"],
            buckets=_SECONDS,
            registry=own,
        )
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            self._exposed = CollectorRegistry()
            MultiProcessCollector(self._exposed)
        self._exposed.register(_FleetGauges(fleet))

    def exposition(self) -> bytes:
        return generate_latest(self._exposed)


class _FleetGauges(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[GaugeMetricFamily]:
        workers = GaugeMetricFamily("corral_workers", "Ready workers.", labels=["model"])
        running = GaugeMetricFamily(
            "corral_running", "Sequences being generated.", labels=["model"]
        )
        waiting = GaugeMetricFamily(
            "corral_waiting", "Sequences in workers' queues.", labels=["model"]
        )
        for pool in self._fleet.pools():
            links = self._fleet.ready_links(pool)
            workers.add_metric([pool.name], len(links))
            running.add_metric([pool.name], sum(link.load.running for link in links))
            waiting.add_metric([pool.name], sum(link.load.waiting for link in links))
        yield from (workers, running, waiting)
