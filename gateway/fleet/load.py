"""Reports each model's load: now as Prometheus gauges, and over the last half hour for plots."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial

import numpy as np
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from typing_extensions import TypedDict

from corral.gateway.fleet.fleet import Fleet

_SAMPLE_SECONDS = 1
_SAMPLES_IN_A_STEP = 5
_STEPS = 360


class FleetGauges(Collector):
    """Reads the fleet at each scrape."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[GaugeMetricFamily]:
        by_model = partial(GaugeMetricFamily, labels=["model"])
        workers = by_model("corral_workers", "Ready workers.")
        running = by_model("corral_running", "Sequences being generated.")
        waiting = by_model("corral_waiting", "Sequences in workers' queues.")
        for pool in self._fleet.pools():
            generating, queued = self._fleet.load(pool)
            workers.add_metric([pool.name], len(self._fleet.ready_links(pool)))
            running.add_metric([pool.name], generating)
            waiting.add_metric([pool.name], queued)
        yield from (workers, running, waiting)
        yield GaugeMetricFamily(
            "corral_cluster_file_errors",
            "Errors that keep the cluster file, or some of its models, from being in force.",
            len(self._fleet.file_errors),
        )


class Point(TypedDict):
    """One model during one step of five seconds."""

    time: int
    model: str
    running: int
    """The most sequences that its workers ran, when looked at each second."""
    waiting: int
    """The most that were in its workers' queues, or waited at this gateway for it to load."""
    first_token_median: float | None
    """In seconds, of this gateway's requests. Null if there were none."""
    first_token_p95: float | None


class LoadHistory:
    """One gateway's recent points. They are lost when it stops; Prometheus keeps longer ones."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._steps = deque[list[Point]](maxlen=_STEPS)
        self._waits = defaultdict[str, list[float]](list)

    def points(self) -> list[Point]:
        return [point for step in self._steps for point in step]

    def note_first_token(self, model: str, seconds: float) -> None:
        self._waits[model].append(seconds)

    async def record(self) -> None:
        """Add a step every few seconds, until cancelled."""
        while True:
            loads = defaultdict[str, list[tuple[int, int]]](list)
            for _ in range(_SAMPLES_IN_A_STEP):
                await asyncio.sleep(_SAMPLE_SECONDS)
                for model, load in self._loads().items():
                    loads[model].append(load)
            self._steps.append([self._point(model, samples) for model, samples in loads.items()])
            self._waits.clear()

    def _loads(self) -> dict[str, tuple[int, int]]:
        # Apart from `record`, whose variables would keep a forgotten model in memory.
        loads = {}
        for pool in self._fleet.pools():
            running, queued = self._fleet.load(pool)
            loads[pool.name] = running, queued + self._fleet.waiting.count(pool.name)
        return loads

    def _point(self, model: str, loads: list[tuple[int, int]]) -> Point:
        waits = self._waits[model]
        median, p95 = np.percentile(waits, [50, 95]).tolist() if waits else (None, None)
        return Point(
            time=int(time.time()),
            model=model,
            running=max(running for running, _ in loads),
            waiting=max(waiting for _, waiting in loads),
            first_token_median=median,
            first_token_p95=p95,
        )
