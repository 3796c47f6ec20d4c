"""Keeps the fleet of `corral serve` in step with its cluster file."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from watchfiles import awatch

from corral.deploy.cluster_file import read_cluster_file
from corral.deploy.local.options import ServeOptions, check_secrets, warn_of_unused_keys
from corral.deploy.local.plans import Planner
from corral.deploy.local.replicas import ModelPlan
from corral.deploy.local.supervisor import Supervisor
from corral.deploy.sections import ClusterFile, ModelSection
from corral.errors import SetupError
from corral.policy import Policy
from corral.policy.routes import Traits
from corral.runtime.files import Stamp, stamp_of

log = logging.getLogger(__name__)

# An editor may write a file in several steps.
_QUIET_SECONDS = 0.3
# The first part of a file is valid too, and looks like a removal. Its next write cancels that.
_REMOVAL_DELAY_SECONDS = 2
# A model may have been unreadable only because the hub or a disk was away.
_RETRY_SECONDS = 60


class Reloader:
    """Gives a supervisor its first models, and those of each save of their file."""

    def __init__(self, planner: Planner, flags: Mapping[str, Any], first: ClusterFile) -> None:
        self.options = ServeOptions.combine(flags, first)
        self._planner = planner
        self._flags = flags
        self._cluster = first
        """The version of the file that is in force."""
        self._left_out: list[SetupError] = []
        self._refusal = ""
        """Why the last save was refused, if it was."""
        self._retry_at = math.inf

    async def start(self, supervisor: Supervisor) -> None:
        """Start the first models. Of a file's, go on without those that fail, unless all do."""
        supervisor.declarer.publish(Policy().with_people_of(self._cluster.policy))
        optional = self._cluster.local_models if self._planner.is_file else []
        await self._apply(supervisor, self._cluster, optional, is_saved=True)

    async def watch(self, supervisor: Supervisor, path: Path, applied: Stamp) -> None:
        """Apply the file after each save since the stamp `applied`, until cancelled."""
        # Editors replace a file, and Kubernetes a link to it, so only its folders can be watched.
        # The timeouts cover a link that has moved, and a file system that sends no events.
        changes = awatch(
            *{path.absolute().parent, path.resolve().parent},
            watch_filter=lambda _, changed: Path(changed).name in (path.name, path.resolve().name),
            recursive=False,
            rust_timeout=1000,
            yield_on_timeout=True,
        )
        latest: asyncio.Task[None] | None = None
        async with contextlib.aclosing(changes), asyncio.TaskGroup() as group:
            async for _ in changes:
                saved = stamp_of(path)
                if saved != applied:
                    applied = saved
                    latest = group.create_task(self._reload(supervisor, path, latest))
                elif time.monotonic() > self._retry_at and (not latest or latest.done()):
                    latest = group.create_task(self._retry(supervisor))

    def memory_limit(self, cluster: ClusterFile) -> int | None:
        return self._flags.get("max_memory") or cluster.max_memory

    async def _reload(
        self, supervisor: Supervisor, path: Path, earlier: asyncio.Task[None] | None
    ) -> None:
        if earlier:  # It may be stuck on the very mistake that this save corrects.
            earlier.cancel()
            await asyncio.wait([earlier])
        await asyncio.sleep(_QUIET_SECONDS)
        log.info("Applying %s", path)
        try:
            await self._apply_save(supervisor, read_cluster_file(path))
        except Exception as error:  # Whatever is wrong with a file must not end the fleet.
            _log_failure(error)
            self._refusal = f"The last save of the cluster file was refused: {error}"
        else:
            log.info("Applied %s", path)
            self._refusal = ""
        self._report(supervisor)

    async def _retry(self, supervisor: Supervisor) -> None:
        """Read the models that were left out again, and no others."""
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        try:
            await self._apply(supervisor, self._cluster, self._broken(supervisor), is_saved=False)
        except Exception as error:
            _log_failure(error)

    async def _apply_save(self, supervisor: Supervisor, cluster: ClusterFile) -> None:
        warn_of_unused_keys(cluster)
        check_secrets(cluster)
        unapplied = self.options.differences(ServeOptions.combine(self._flags, cluster))
        kept = {name for model in cluster.local_models for name in model.all_names}
        keeps_models = all(kept.issuperset(plan.names) for plan in supervisor.plans.values())
        if not (keeps_models and cluster.teams.keys() >= self._cluster.teams.keys()):
            await asyncio.sleep(_REMOVAL_DELAY_SECONDS)
        # Removing a person must not wait for a model that takes minutes to load, or fails to.
        supervisor.declarer.publish(supervisor.declarer.policy.with_people_of(cluster.policy))
        await self._apply(supervisor, cluster, self._broken(supervisor), is_saved=True)
        if unapplied:
            log.warning("Restart to apply the change of %s", ", ".join(unapplied))

    async def _apply(
        self,
        supervisor: Supervisor,
        cluster: ClusterFile,
        optional: list[ModelSection],
        *,
        is_saved: bool,
    ) -> None:
        limit = self.memory_limit(cluster)
        plans, left_out = await self._planner.plan(
            cluster.local_models, limit, supervisor.plans, optional, is_saved=is_saved
        )
        for error in left_out:
            log.error("%s", error)
        may_fail = [model.name[0] for model in cluster.local_models if model in optional]
        check_mixing(cluster, plans)
        declarer, earlier = supervisor.declarer, supervisor.declarer.policy
        # A retry applies the last good file again, and must not undo a later one's teams.
        policy = cluster.policy.with_people_of(earlier)
        # Models that are on their way out keep their prices.
        interim = policy.model_copy(update={"prices": earlier.prices | policy.prices})
        declarer.publish(interim, coming={name for plan in plans for name in plan.names})
        try:
            await supervisor.apply(plans, limit, may_fail)
        except BaseException:
            declarer.publish(earlier)
            raise
        declarer.publish(policy)
        has_standby = cluster.standby and not self._flags.get("no_standby")
        on_demand = [plan for plan in plans if has_standby and not plan.scaling.min]
        supervisor.standby.prepare_for(plan.launches[0] for plan in on_demand)
        self._cluster = cluster
        self._left_out = left_out
        self._retry_at = time.monotonic() + _RETRY_SECONDS if left_out else math.inf
        self._report(supervisor)

    def _broken(self, supervisor: Supervisor) -> list[ModelSection]:
        """Return the entries in force that have never worked. Unchanged, they refuse no save."""
        served = supervisor.served_names
        return [model for model in self._cluster.local_models if model.name[0] not in served]

    def _report(self, supervisor: Supervisor) -> None:
        errors = [self._refusal, *map(str, self._left_out)]
        supervisor.file_errors = [error for error in errors if error]


def check_mixing(cluster: ClusterFile, plans: list[ModelPlan]) -> None:
    """Refuse a route to models that cannot stand in for each other."""
    traits: dict[str, Traits] = {}
    for plan in plans:
        traits |= plan.declaration.traits() if plan.declaration else {}
    for fault in cluster.policy.mixing_faults(traits).values():
        raise SetupError(fault)


def _log_failure(error: Exception) -> None:
    is_unexpected = not isinstance(error, SetupError)
    log.error("%s The fleet stays as it was.", error, exc_info=is_unexpected)
