"""Takes the jobs that this gateway can run, and keeps their leases."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from corral.errors import CommitUnconfirmed, Overloaded, StoreUnavailable
from corral.gateway.generation.services import Services
from corral.gateway.jobs import leases
from corral.gateway.jobs.leases import Job, Kind, LeaseLost
from corral.gateway.storage.sweeping import withdraw
from corral.runtime.waiting import wait_at_most

log = logging.getLogger(__name__)

Handler = Callable[[Job], Awaitable[None]]
"""Runs a job, or its next stage, from what is stored of it."""

_POLL_SECONDS = 1
_LONGEST_REST_SECONDS = 0.2
_AT_ONCE_IN_A_QUEUE: dict[Kind, int] = {"batch": 4, "response": 256}


class JobRunner(Collector):
    """Runs each job that it has leased in a task of its own."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._database = services.database
        self._lease_seconds = services.settings.storage.lease_seconds
        self._running: dict[asyncio.Task[None], Job] = {}
        self._to_release: list[Job] = []
        self._next_renewal = 0.0
        self._wake = asyncio.Event()
        self._arriving = Counter[str]()
        self._refused: set[str] = set()
        """Jobs whose clients got an error, although the database may have stored them."""

    @contextlib.contextmanager
    def arriving(self, job: Job) -> Iterator[None]:
        """Count a job while its request waits for the database. Refuse it if too many do."""
        limit = self._services.settings.storage.max_jobs
        if self._arriving[job.owner] >= limit:
            raise Overloaded(
                f"This key has {limit} jobs waiting to be stored, the limit (--max-jobs)."
            )
        self._arriving[job.owner] += 1
        try:
            yield
        finally:
            self._arriving -= Counter([job.owner])

    async def add(self, job: Job, storing: Awaitable[None]) -> None:
        """Wait for the write that stores a new job. If that raises, the job does not run."""
        try:
            await storing
        except CommitUnconfirmed:
            self._refused.add(job.id)
            raise
        self._wake_for(job)

    def note_cancelled(self) -> None:
        """Look at the leases now, because a job has been cancelled."""
        self._next_renewal = 0.0
        self._wake.set()

    async def run(self, handlers: Mapping[Kind, Handler]) -> None:
        """Run jobs until cancelled, and then hand them back, so that others go on at once."""
        try:
            while True:
                self._wake.clear()
                began = time.monotonic()
                try:
                    await self._keep_leases()
                    await self._take_jobs(handlers)
                except StoreUnavailable:
                    pass  # The database has logged it.
                except Exception:  # Ordinary requests need no jobs, so the gateway goes on.
                    log.exception("Looking for jobs failed")
                # In a burst every new job wakes this loop, which must not take all the time.
                await asyncio.sleep(min(4 * (time.monotonic() - began), _LONGEST_REST_SECONDS))
                await wait_at_most(min(_POLL_SECONDS, self._lease_seconds / 4), self._wake.wait())
        finally:
            self._to_release += self._running.values()
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
            with contextlib.suppress(StoreUnavailable):
                await wait_at_most(_POLL_SECONDS, self._release())

    def collect(self) -> Iterator[GaugeMetricFamily]:
        if not self._database.exists:
            return
        yield GaugeMetricFamily(
            "corral_database_up", "1 if the database works.", value=self._database.is_up
        )
        jobs = GaugeMetricFamily("corral_jobs", "Jobs that this process runs.", labels=["kind"])
        for kind in _AT_ONCE_IN_A_QUEUE:
            jobs.add_metric([kind], sum(job.kind == kind for job in self._running.values()))
        yield jobs

    def _wake_for(self, job: Job) -> None:
        """Look for jobs now, unless this one's queue has enough running to last until the poll."""
        running = sum(each.queue == job.queue for each in self._running.values())
        if job.kind == "batch" or running <= _AT_ONCE_IN_A_QUEUE[job.kind] // 2:
            self._wake.set()

    async def _keep_leases(self) -> None:
        """Renew the leases, and stop the jobs that are no longer this gateway's to run."""
        await self._release()
        if not self._running or time.monotonic() < self._next_renewal:
            return
        self._next_renewal = time.monotonic() + min(_POLL_SECONDS, self._lease_seconds / 4)
        running = dict(self._running)
        held = await self._database.write(leases.renew, running.values(), self._lease_seconds)
        for task, job in running.items():
            if not (job.id in held and self._can_run(job)):
                task.cancel()
                self._to_release.append(job)

    async def _release(self) -> None:
        if refused := set(self._refused):
            await self._database.write(withdraw, refused)
            self._refused -= refused
        released, self._to_release = self._to_release, []
        if released:
            await self._database.write(leases.release, released)

    async def _take_jobs(self, handlers: Mapping[Kind, Handler]) -> None:
        counts = Counter(job.queue for job in self._running.values())
        free = await self._database.read(leases.free_jobs, max(_AT_ONCE_IN_A_QUEUE.values()))
        ours, wanted = {job.id for job in self._running.values()}, []
        for job in free:
            has_room = counts[job.queue] < _AT_ONCE_IN_A_QUEUE[job.kind]
            if job.id not in ours and (has_room or job.seconds_left <= 0) and self._can_run(job):
                counts[job.queue] += 1
                wanted.append(job.id)
        if wanted:
            for job in await self._database.write(leases.claim, wanted, self._lease_seconds):
                if job.id in self._refused:
                    continue
                task = asyncio.create_task(self._run_job(handlers[job.kind], job))
                self._running[task] = job
                task.add_done_callback(self._running.pop)

    def _can_run(self, job: Job) -> bool:
        """Return whether the job's owner and models are known here, or it is overdue."""
        knows_owner = self._services.directory.of_owner(job.owner, job.key)
        has_models = set(job.models) <= self._services.fleet.all_names
        return job.seconds_left <= 0 or bool(knows_owner and has_models)

    async def _run_job(self, handler: Handler, job: Job) -> None:
        """Run a job. After a failure its lease runs out, which is the pause before the next try."""
        try:
            await handler(job)
            self._to_release.append(job)
            self._wake_for(job)
        except (LeaseLost, StoreUnavailable):
            pass
        except Exception:
            log.exception("Job %s failed, and will be tried again", job.id)
