"""What the gateway knows of models and workers, kept current from the controllers."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Collection

from corral.errors import CorralError, InvalidRequest, NameInUse, SetupError, Unavailable
from corral.gateway.fleet.catalog import Catalog, Revisions
from corral.gateway.fleet.hosted import Hosted
from corral.gateway.fleet.link import Link
from corral.gateway.fleet.pool import Pool
from corral.gateway.fleet.routing import Router
from corral.gateway.fleet.waiting import WaitingRequests
from corral.gateway.prompt.model import Model
from corral.policy import Policy
from corral.policy.routes import Path, paths_from
from corral.protocol.controller_client import ControllerAway, ControllerClient
from corral.protocol.membership import ModelInfo, Snapshot
from corral.settings import Routing

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_POLL_SECONDS = 0.02
_ARRIVAL_SECONDS = 10
_NO_POLICY = Policy()


class Fleet:
    """The known models, and a link to each of their workers."""

    def __init__(self, routing: Routing) -> None:
        self.router = Router(routing)
        self.links: dict[str, Link] = {}
        self.known: dict[str, ModelInfo] = {}
        self.closed = False
        self.waiting = WaitingRequests()
        self._links_by_name: dict[str, list[Link]] = {}
        self._arrivals_due = 0.0
        self._catalog = Catalog()
        self._paths_of_routes: dict[str, list[Path]] = {}
        self._offered: dict[str, ModelInfo] = {}
        self._controllers: dict[str, ControllerClient] = {}
        self._revisions = Revisions(self._controllers_with, on_loaded=self._reindex)

    def offer(self, name: str, model: Model) -> None:
        """Add a model for counting tokens, whether or not a worker ever serves it."""
        self._revisions.models[model.revision] = model
        self._offered[name] = ModelInfo(
            name, model.revision, model.own_context_length, int(time.time())
        )
        self._reindex()

    @property
    def is_informed(self) -> bool:
        """Whether the list of models is known. Until it is, no name can be called unknown."""
        return bool(self.known or self._catalog.snapshots or not self._controllers)

    @property
    def names(self) -> Collection[str]:
        return self.known.keys()

    @property
    def all_names(self) -> set[str]:
        """With those of routes and of providers' models."""
        return {*self.known, *self.policy.routes, *self.policy.hosted}

    @property
    def policy(self) -> Policy:
        """The cluster file's latest, or an empty one."""
        return self._catalog.policy or _NO_POLICY

    @property
    def has_policy(self) -> bool:
        """Whether a controller has told of a cluster file."""
        return self._catalog.policy is not None

    @property
    def file_errors(self) -> list[str]:
        """Why the cluster file is not, or not wholly, in force."""
        return self._catalog.file_errors

    def pool(self, name: str) -> Pool:
        """Return the pool of one of `names`, whether or not it has workers.

        It has the model of the newest ready worker, and the least context among that model's.
        An adapter stays with the model that it was checked against.
        """
        known = self.known[name]
        base, revision = known.base or name, known.revision
        workers = [link.worker for link in self._links_by_name.get(base, ()) if link.ready]
        if workers and not known.adapter:
            revision = max(workers, key=lambda worker: worker.generation).revision
        if model := self._revisions.models.get(revision):
            contexts = (w.context_length for w in workers if w.revision == revision)
            context = min(contexts, default=known.context_length)
            return Pool(name, model, context, known.created, base, known.adapter)
        if fault := self.fault(name):
            raise Unavailable(f"{name} is disabled, because its profile cannot be used: {fault}")
        raise Unavailable(f"The gateway is still loading the profile of {name}.")

    def model(self, name: str) -> Pool | Hosted:
        """Return the model of a name that a route has, or that is among `all_names`."""
        if entry := self.policy.hosted.get(name):
            return Hosted(name, entry)
        if name not in self.known:
            raise Unavailable(f"{name} is not served now. `corral status` shows the fleet.")
        return self.pool(name)

    def paths_from(self, name: str) -> list[Path]:
        """Return one way from a name to each model that may answer for it."""
        return self._paths_of_routes.get(name) or [(name,)]

    def models_behind(self, name: str, *, with_fallbacks: bool = True) -> list[Pool | Hosted]:
        """Return the models that may answer for a name, as far as they are known."""
        models = []
        for path in paths_from(self.policy.routes, name, with_fallbacks=with_fallbacks):
            with contextlib.suppress(Unavailable):
                models.append(self.model(path[-1]))
        return models

    def pools(self) -> list[Pool]:
        """Return the pools of all names whose profile is loaded."""
        pools = []
        for name in sorted(self.known):
            with contextlib.suppress(Unavailable):
                pools.append(self.pool(name))
        return pools

    async def wait_for_arrivals(self, name: str) -> None:
        """Wait for the models behind a name that have only just come, until they can be used."""
        while time.monotonic() < self._arrivals_due:
            if not any(self._is_arriving(path[-1]) for path in self.paths_from(name)):
                return
            await asyncio.sleep(_POLL_SECONDS)

    def has_settled(self, names: Collection[str]) -> bool:
        """Return whether these names are known, and no profile is still being loaded."""
        return self.all_names >= set(names) and not self._revisions.is_loading

    def fault(self, name: str) -> str | None:
        """Return why a name is disabled, or None if it is not."""
        if any(link.ready for link in self._links_by_name.get(name, ())):
            return None
        return self._revisions.faults.get(self.known[name].revision)

    def all_links(self, pool: Pool) -> list[Link]:
        """Return the links to a pool's workers, in whatever state."""
        links = self._links_by_name.get(pool.base, ())
        return [link for link in links if link.worker.revision == pool.model.revision]

    def ready_links(self, pool: Pool) -> list[Link]:
        return [link for link in self.all_links(pool) if link.ready]

    def load(self, pool: Pool) -> tuple[int, int]:
        """Return how many sequences run on a pool's ready workers, and how many wait there."""
        loads = [link.load for link in self.ready_links(pool)]
        return sum(load.running for load in loads), sum(load.waiting for load in loads)

    def has_successor(self, pool: Pool) -> bool:
        """Return whether a pool without ready workers has lost its name to one that has some."""
        with contextlib.suppress(Unavailable):
            return bool(self.ready_links(self.pool(pool.name)))
        return False

    def loads_on_demand(self, name: str) -> bool:
        return name in self.known and self.known[name].on_demand

    def takes_requests(self, pool: Pool | Hosted) -> bool:
        """Return whether a model has a provider or a ready worker, or gets one for a request."""
        if isinstance(pool, Hosted):
            return True
        return self.loads_on_demand(pool.name) or bool(self.ready_links(pool))

    def takes_images(self, pool: Pool) -> bool:
        """Return whether the model can see, unless none of its ready workers can."""
        able = ["images" in link.worker.features for link in self.ready_links(pool)]
        return pool.model.can_see and any(able or [True])

    async def forget(self, name: str) -> None:
        """Have the controllers remove one of `names` that has no worker."""
        if name in self.policy.routes or name in self.policy.hosted:
            raise NameInUse(f"{name} is in the cluster file. Remove it there.", param="model")
        if name in self._offered:
            raise InvalidRequest(f"{name} is offered by this gateway's --tokenizer.", param="model")
        if live := [link for link in self._links_by_name.get(name, ()) if link.connected]:
            raise NameInUse.by(name, live[0].worker.id)
        try:
            for controller in self._controllers.values():
                await controller.forget(name)
        except (ControllerAway, SetupError) as error:
            log.warning("%s", error)
            raise Unavailable(
                f"A controller did not forget {name}. The gateway's log has the cause."
            ) from error
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2):
                while name in self.known:
                    await asyncio.sleep(_POLL_SECONDS)

    async def watch(self, controllers: list[str]) -> None:
        """Follow the controllers, and keep a link to every worker, until cancelled."""
        self._controllers = {address: ControllerClient(address) for address in controllers}
        try:
            async with asyncio.TaskGroup() as self._tasks:
                for controller in self._controllers.values():
                    self._tasks.create_task(self._follow(controller))
                    self._tasks.create_task(self.waiting.report_to(controller))
        finally:
            self.closed = bool(controllers)
            self._revisions.keep_only(list(self._revisions.models))

    async def catch_up(self, seconds: float) -> None:
        """Wait until the fleet that already runs can be used, or has failed to answer."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.sleep(0)  # Let `watch` begin.
                while not self._has_caught_up():
                    await asyncio.sleep(_POLL_SECONDS)

    def _controllers_with(self, revision: str) -> list[ControllerClient]:
        return [self._controllers[address] for address in self._catalog.controllers_with(revision)]

    def _is_arriving(self, name: str) -> bool:
        """Return whether a model lacks only its profile, or the first link to a ready worker."""
        known = self.known.get(name)
        if not known:
            return False
        states = {link.state for link in self._links_by_name.get(known.base or name, ())}
        if "ready" in states:
            return False
        return "connecting" in states or not self._revisions.is_settled(known.revision)

    def _has_caught_up(self) -> bool:
        catalog = self._catalog
        return (
            bool(catalog.snapshots or catalog.unreachable == self._controllers.keys())
            and not self._revisions.is_loading
            and not any(link.state == "connecting" for link in self.links.values())
        )

    async def _follow(self, controller: ControllerClient) -> None:
        """Poll one controller for snapshots and apply each, retrying while it is unreachable."""
        version, catalog = "", self._catalog
        try:
            while True:
                try:
                    snapshot = await controller.snapshot(after=version)
                except CorralError as error:
                    if isinstance(error, SetupError) and not catalog.snapshots:
                        raise  # A wrong token is fatal only before the first snapshot.
                    if controller.address not in catalog.unreachable:
                        log.warning("%s; will keep trying", error)
                    version = ""
                    catalog.unreachable.add(controller.address)
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    version = snapshot.version
                    self._apply_snapshot(controller.address, snapshot)
        finally:
            await controller.aclose()

    def _apply_snapshot(self, controller: str, snapshot: Snapshot) -> None:
        self._catalog.update(controller, snapshot)
        routes = self.policy.routes
        self._paths_of_routes = {name: paths_from(routes, name) for name in routes}
        self._arrivals_due = time.monotonic() + _ARRIVAL_SECONDS
        for worker in snapshot.workers:
            if link := self.links.get(worker.id):
                link.worker = worker
            else:
                link = self.links[worker.id] = Link(worker, self.waiting.wake_all)
                self._tasks.create_task(self._maintain_link(link))
        self._reindex()

    async def _maintain_link(self, link: Link) -> None:
        """Keep a link connected while its worker is listed, and then remove it.

        An open connection is kept even if the controllers have forgotten the worker.
        """
        while self._catalog.lists_worker(link.worker.id):
            link.fault = self._revisions.faults.get(link.worker.revision)
            if link.worker.state == "ready" and link.worker.revision in self._revisions.models:
                await link.run()
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                await asyncio.sleep(_POLL_SECONDS)
        del self.links[link.worker.id]
        self._reindex()

    def _reindex(self) -> None:
        """Rebuild the names and their links, and keep only the revisions that they use."""
        listed = self._offered | self._catalog.models
        self.known = {name: self._usable(model) for name, model in listed.items()}
        self._links_by_name = defaultdict(list)
        for link in self.links.values():
            for name in link.worker.names:
                self._links_by_name[name].append(link)
        in_use = {model.revision for model in (*self._offered.values(), *listed.values())}
        in_use |= {model.revision for model in self.known.values()}
        self._revisions.keep_only(in_use | {link.worker.revision for link in self.links.values()})

    def _usable(self, model: ModelInfo) -> ModelInfo:
        """Return a name's entry, or its earlier one until the new revision's profile is loaded."""
        revisions = self._revisions
        is_settled = revisions.is_settled(model.revision)
        earlier = self.known.get(model.name, model)
        return earlier if not is_settled and earlier.revision in revisions.models else model
