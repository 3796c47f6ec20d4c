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
            links = self._fleet.ready_links(pool)
            workers.add_metric([pool.name], len(links))
            running.add_metric([pool.name], sum(link.load.running for link in links))
            waiting.add_metric([pool.name], sum(link.load.waiting for link in links))
        yield from (workers, running, waiting)
