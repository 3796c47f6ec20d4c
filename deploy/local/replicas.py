"""Keeps the right number of one model's workers running under `corral serve`."""

import asyncio
import logging
import time
from dataclasses import dataclass, replace

from corral.deploy.declarations import Declaration, Declarer
from corral.deploy.local.launch import Launch
from corral.deploy.local.machine import Machine
from corral.deploy.local.process import LoadFailed, WorkerProcess
from corral.deploy.local.standby import Standby
from corral.deploy.scaling import Autoscaler
from corral.deploy.sections import Autoscaling

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 30


@dataclass(frozen=True)
class ModelPlan:
    """All that is needed to run one model."""

    name: str
    launches: list[Launch]
    """One for each worker that it may have."""
    scaling: Autoscaling
    declaration: Declaration | None = None
    """Only a model of a cluster file has one."""

    @property
    def names(self) -> list[str]:
        return self.declaration.names if self.declaration else [self.name]


class ReplicaSet:
    """The workers of one version of a model. They start at once, and then follow `adjust`."""

    def __init__(
        self,
        plan: ModelPlan,
        count: int,
        generation: int,
        flags: list[str],
        machine: Machine,
        standby: Standby,
    ) -> None:
        self.plan = plan
        self.generation = generation
        self.is_replacing = False
        """Its predecessor had to stop first, so requests wait for its first worker."""
        self.first_failure: LoadFailed | None = None
        """Why one of its first workers failed, until any worker is ready."""
        self._flags = flags
        self._machine = machine
        self._standby = standby
        self._workers: dict[int, WorkerProcess] = {}
        """By the index of their launch. Those that are stopping are no longer here."""
        self._autoscaler = Autoscaler()
        self._pause, self._restart_at, self._adjusted_at = _SHORTEST_PAUSE, 0.0, 0.0
        self._resize(count)

    def __len__(self) -> int:
        return len(self._workers)

    @property
    def is_serving(self) -> bool:
        return any(worker.link and worker.link.ready for worker in self._workers.values())

    def can_follow(self, plan: ModelPlan) -> bool:
        """Return whether a new plan differs only in what needs no new workers."""
        ours, theirs = self.plan.declaration, plan.declaration
        is_same_model = bool(ours and theirs and ours.revision == theirs.revision)
        pairs = zip(self.plan.launches, plan.launches, strict=False)
        must_load = plan.scaling.min and not (self.plan.scaling.min or len(self))
        return is_same_model and not must_load and all(old == new for old, new in pairs)

    async def loaded(self) -> None:
        """Wait until its first workers are ready, or raise why one is not."""
        workers = list(self._workers.values())
        while True:
            for worker in workers:
                if worker.failure:
                    self.first_failure = worker.failure
                    raise worker.failure
            if all(worker.state != "loading" for worker in workers):
                return
            await asyncio.sleep(_POLL_SECONDS)

    def adjust(self, declarer: Declarer) -> None:
        """Note the workers that have ended, and start or stop some to suit the load."""
        now, scaling = time.monotonic(), self.plan.scaling
        if self.is_serving:
            self.first_failure = None
        for index, worker in list(self._workers.items()):
            worker.is_optional = index >= scaling.min
            self.is_replacing &= worker.state == "loading"
            if worker.state in ("stopping", "ended"):
                self._note_end(self._workers.pop(index), now)
        self.update_declaration()
        is_awaited = bool(self.plan.declaration and declarer.is_awaited(self.plan.declaration))
        waits_for_room = all(worker.waits_for_room for worker in self._workers.values())
        if waits_for_room and not (is_awaited or scaling.min):
            self._resize(0)  # Its requests have left, so no other model must make room for it.
        sequences = max(self._sequences(), is_awaited)
        self._adjusted_at = now
        count = self._autoscaler.decide(scaling, len(self), sequences, now)
        self._resize(count if now >= self._restart_at else min(count, len(self)))

    def update_declaration(self) -> None:
        """Declare whether a request that finds no worker should wait for one."""
        if declaration := self.plan.declaration:
            declaration.on_demand = self.is_replacing or not self.plan.scaling.min

    def retire(self) -> None:
        """Have all its workers finish their answers and exit."""
        self._resize(0)

    def _sequences(self) -> int:
        """Return the sequences on its workers. Loading, or a recent step, counts as one."""
        links = [worker.link for worker in self._workers.values() if worker.link]
        is_loading = len(links) < len(self)
        has_worked = any(link.last_active > self._adjusted_at for link in links)
        return max(sum(link.queue_depth for link in links), is_loading or has_worked)

    def _resize(self, count: int) -> None:
        plan = self.plan
        for index in sorted(self._workers, reverse=True):
            if len(self) > count or index >= len(plan.launches):
                self._workers.pop(index).stop()
        for index, launch in enumerate(plan.launches):
            if len(self) < count and index not in self._workers:
                settings = replace(launch.settings, generation=self.generation)
                self._workers[index] = WorkerProcess(
                    replace(launch, settings=settings),
                    self._flags,
                    self._machine,
                    self._standby,
                    is_optional=index >= plan.scaling.min,
                )

    def _note_end(self, worker: WorkerProcess, now: float) -> None:
        """Log why a worker ended by itself, and put off the next start."""
        name, declaration = self.plan.name, self.plan.declaration
        if worker.failure:
            what = f"failed to load: {str(worker.failure).rstrip('.')}"
            if declaration:
                declaration.is_doubtful = True
            if declaration and not any(each.link for each in self._workers.values()):
                declaration.fail(str(worker.failure))
        elif worker.crash:
            what = worker.crash
        else:
            return
        was_steady = worker.ready_at is not None and now - worker.ready_at > 60
        self._pause = _SHORTEST_PAUSE if was_steady else min(self._pause * 2, _LONGEST_PAUSE)
        if worker.is_optional and not len(self):
            log.warning("The worker for %s %s; a later request starts another", name, what)
        else:
            self._restart_at = now + self._pause
            log.warning("The worker for %s %s; restarting it in %g s", name, what, self._pause)
