"""The fleet's workers and their load, as Prometheus gauges."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from corral.gateway.fleet.fleet import Fleet


class FleetGauges(Collector):
    """Reads the fleet at each scrape."""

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
            workers.add_metric([pool.name], len(self._fleet.ready_links(pool)))
            for gauge, sequences in zip((running, waiting), self._fleet.load(pool), strict=True):
                gauge.add_metric([pool.name], sequences)
        yield from (workers, running, waiting)
        yield GaugeMetricFamily(
            "corral_cluster_file_errors",
            "Errors that keep the cluster file, or some of its models, from being in force.",
            len(self._fleet.file_errors),
        )
