"""Brings the workers of `corral serve` from one set of models to the next."""

import asyncio
import logging
from collections.abc import Collection

from corral.deploy.declarations import Declarer
from corral.deploy.local.machine import Machine
from corral.deploy.local.process import REMOTE_WAIT_SECONDS, LoadFailed
from corral.deploy.local.replicas import ModelPlan, ReplicaSet
from corral.deploy.local.standby import Standby
from corral.errors import SetupError
from corral.runtime.waiting import gather_or_cancel, wait_at_most

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
# Gateways learn of a change in this time, and send off what they had prepared for the old workers.
_HANDOVER_SECONDS = 1


class ModelFailed(SetupError):
    """A model of a new plan did not load, so the fleet stays as it was."""

    def __init__(self, name: str, failure: LoadFailed) -> None:
        super().__init__(f"{name} failed to load: {failure}")
        self.failure = failure


class Supervisor:
    """Runs a replica set for each model, and changes them all or not at all."""

    def __init__(
        self, machine: Machine, declarer: Declarer, flags: list[str], generation: int = 0
    ) -> None:
        self._machine = machine
        self.declarer = declarer
        self.standby = Standby(machine)
        self._flags = flags
        self._next_generation = generation
        self._sets: dict[str, ReplicaSet] = {}
        self.file_errors: list[str] = []
        """What is wrong with the cluster file, for the gateways to show."""

    @property
    def plans(self) -> dict[str, ModelPlan]:
        return {name: each.plan for name, each in self._sets.items()}

    @property
    def served_names(self) -> list[str]:
        """The names of all models but those that have failed, and never loaded."""
        working = [each for each in self._sets.values() if not each.first_failure]
        return [name for each in working for name in each.plan.names]

    async def run(self) -> None:
        """Restart, load and unload workers, until cancelled."""
        while True:
            for each in self._sets.values():
                each.adjust(self.declarer)
            self.declarer.file_errors = self.file_errors + [
                f"{name} has never loaded: {each.first_failure}"
                for name, each in self._sets.items()
                if each.first_failure
            ]
            await asyncio.sleep(_TICK_SECONDS)

    async def apply(
        self, plans: list[ModelPlan], max_memory: int | None, optional: Collection[str] = ()
    ) -> None:
        """Change the fleet to these models. If one fails, or this is cancelled, go back.

        A model that is named in `optional` may fail, unless all do. It is tried again later.
        New workers start beside the old ones. Where memory does not hold both, the old ones stop
        first, and requests wait.
        """
        before, earlier_max = self._sets, self._machine.max_memory
        self._machine.max_memory = max_memory
        kept = {p.name for p in plans if p.name in before and before[p.name].can_follow(p)}
        outgoing = {name: each for name, each in before.items() if name not in kept}
        counts = {name: len(each) for name, each in before.items()}
        changed = [(p, p.scaling.clamp(counts.get(p.name, 0))) for p in plans if p.name not in kept]
        launches = [launch for plan, count in changed for launch in plan.launches[:count]]
        must_swap = any(map(len, outgoing.values())) and not self._machine.holds(launches)
        self.declarer.keep(name for plan in plans for name in plan.names)

        incoming: dict[str, ReplicaSet] = {}
        try:
            if must_swap:
                await self._stop_first(outgoing, plans)
            incoming = self._start(changed)
            await gather_or_cancel(
                _load(each, outgoing, is_optional=name in optional)
                for name, each in incoming.items()
            )
            failures = [
                ModelFailed(name, each.first_failure)
                for name, each in incoming.items()
                if each.first_failure
            ]
            if plans and len(failures) == len(plans) and not self.declarer.policy.hosted:
                raise failures[0]
        except BaseException:
            self._machine.max_memory = earlier_max
            for each in incoming.values():
                each.retire()
            if must_swap:
                self._restore(outgoing, counts)
            self._declare(instead_of=plans)
            raise

        replaced = [each.plan for each in before.values()]
        self._sets = {plan.name: (before | incoming)[plan.name] for plan in plans}
        for plan in plans:
            self._sets[plan.name].plan = plan
        self._declare(instead_of=replaced)
        try:
            await self._hand_over(has_predecessors=bool(before))
        finally:
            for each in outgoing.values():
                each.retire()

    def _start(self, plans: list[tuple[ModelPlan, int]]) -> dict[str, ReplicaSet]:
        generation, self._next_generation = self._next_generation, self._next_generation + 1
        return {
            plan.name: ReplicaSet(plan, count, generation, self._flags, self._machine, self.standby)
            for plan, count in plans
        }

    async def _stop_first(self, outgoing: dict[str, ReplicaSet], plans: list[ModelPlan]) -> None:
        """Stop the old workers, and have their models' requests wait for the new ones."""
        log.info("Memory does not hold both, so %s must finish and stop first", ", ".join(outgoing))
        self._sets = {name: each for name, each in self._sets.items() if name not in outgoing}
        self._declare()
        for plan in plans:
            if plan.declaration and plan.name not in self._sets and _predecessors(plan, outgoing):
                plan.declaration.on_demand = True
                self.declarer.declarations.append(plan.declaration)
        try:
            await self._hand_over(has_predecessors=True)
        finally:
            for each in outgoing.values():
                each.retire()

    def _restore(self, outgoing: dict[str, ReplicaSet], counts: dict[str, int]) -> None:
        """Start the workers again that were stopped for a change which then failed."""
        restarted = self._start([(each.plan, counts[name]) for name, each in outgoing.items()])
        for each in restarted.values():
            each.is_replacing = bool(len(each))
        self._sets = self._sets | restarted

    def _declare(self, instead_of: list[ModelPlan] | None = None) -> None:
        """Declare the running models, and forget the other names of the plans `instead_of`."""
        for each in self._sets.values():
            each.update_declaration()
        plans = self.plans.values()
        self.declarer.declarations = [plan.declaration for plan in plans if plan.declaration]
        names = {name for plan in plans for name in plan.names}
        self.declarer.forget({name for plan in instead_of or () for name in plan.names} - names)

    async def _hand_over(self, *, has_predecessors: bool) -> None:
        await wait_at_most(10, self._published())
        await asyncio.sleep(_HANDOVER_SECONDS if has_predecessors else 0)

    async def _published(self) -> None:
        while not self.declarer.is_published():
            await asyncio.sleep(_TICK_SECONDS)


def _predecessors(plan: ModelPlan, outgoing: dict[str, ReplicaSet]) -> list[ReplicaSet]:
    """Return the sets from which a plan takes over a name."""
    return [each for each in outgoing.values() if set(each.plan.names) & set(plan.names)]


async def _load(
    replicas: ReplicaSet, outgoing: dict[str, ReplicaSet], *, is_optional: bool
) -> None:
    """Wait until a model's first workers are ready. Unless it is optional, raise why one is not.

    A remote server may be down for hours, so a file's other models do not wait long for one.
    """
    plan = replicas.plan
    is_bounded = plan.declaration and plan.launches[0].is_remote
    try:
        async with asyncio.timeout(REMOTE_WAIT_SECONDS if is_bounded else None):
            await replicas.loaded()
    except TimeoutError:
        if any(each.is_serving for each in _predecessors(plan, outgoing)):
            raise ModelFailed(plan.name, LoadFailed.silent_server()) from None
        log.warning("Going on without %s, which joins when its server answers", plan.name)
    except LoadFailed as failure:
        if not is_optional:
            raise ModelFailed(plan.name, failure) from None
