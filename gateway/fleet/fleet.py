"""What the gateway knows of models and workers, kept current from the controllers."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Collection

from corral.errors import SetupError
from corral.gateway.fleet.link import Link
from corral.gateway.fleet.pool import Pool
from corral.gateway.fleet.routing import Router
from corral.gateway.prompt.model import Model
from corral.protocol.controller_client import ControllerAway, ControllerClient
from corral.protocol.membership import ModelInfo, Snapshot, WorkerInfo
from corral.settings import Routing

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25


class Fleet:
    """The known models, and a link to each of their workers."""

    def __init__(self, routing: Routing) -> None:
        self.router = Router(routing)
        self.links: dict[str, Link] = {}
        self.closed = False
        self._links_by_name: dict[str, list[Link]] = {}
        self._listed: dict[str, dict[str, WorkerInfo]] = {}
        """The workers in each controller's latest snapshot."""
        self._unreachable: set[str] = set()
        self._known: dict[str, ModelInfo] = {}
        self._models: dict[str, Model] = {}
        self._controllers: list[str] = []

    def offer(self, name: str, model: Model) -> None:
        """Add a model for counting tokens, whether or not a worker ever serves it."""
        self._models[model.revision] = model
        self._known[name] = ModelInfo(
            name, model.revision, model.own_context_length, int(time.time())
        )

    @property
    def is_informed(self) -> bool:
        """Whether the list of models is known. Until it is, no name can be called unknown."""
        return bool(self._known or self._listed or not self._controllers)

    @property
    def names(self) -> Collection[str]:
        return self._known.keys()

    def pool(self, name: str) -> Pool:
        """Return the pool of one of `names`, whether or not it has workers.

        It has the revision of the newest ready worker, and the least context among that revision's.
        """
        known = self._known[name]
        workers = [link.worker for link in self._links_by_name.get(name, ()) if link.ready]
        if not workers:
            return Pool(name, self._models[known.revision], known.context_length, known.created)
        revision = max(workers, key=lambda worker: worker.generation).revision
        context = min(worker.context_length for worker in workers if worker.revision == revision)
        return Pool(name, self._models[revision], context, known.created)

    def pools(self) -> list[Pool]:
        return [self.pool(name) for name in sorted(self._known)]

    def ready_links(self, pool: Pool) -> list[Link]:
        links = self._links_by_name.get(pool.name, ())
        return [
            link for link in links if link.ready and link.worker.revision == pool.model.revision
        ]

    async def watch(self, controllers: list[str]) -> None:
        """Follow the controllers, and keep a link to every worker, until cancelled."""
        self._controllers = controllers
        try:
            async with asyncio.TaskGroup() as self._tasks:
                for url in controllers:
                    self._tasks.create_task(self._follow(ControllerClient(url)))
        finally:
            self.closed = bool(controllers)

    async def _follow(self, controller: ControllerClient) -> None:
        """Poll one controller for snapshots and apply each, retrying while it is unreachable."""
        version = ""
        try:
            while True:
                try:
                    snapshot = await controller.snapshot(after=version)
                    await self._fetch_models(controller, snapshot)
                except (ControllerAway, SetupError) as error:
                    if isinstance(error, SetupError) and not self._listed:
                        raise  # A wrong token is fatal only before the first snapshot.
                    if controller.address not in self._unreachable:
                        log.warning("%s; will keep trying", error)
                    version = ""
                    self._unreachable.add(controller.address)
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    version = snapshot.version
                    self._unreachable.discard(controller.address)
                    self._apply_snapshot(controller.address, snapshot)
        finally:
            await controller.aclose()

    async def _fetch_models(self, controller: ControllerClient, snapshot: Snapshot) -> None:
        revisions = {m.revision for m in snapshot.models} | {w.revision for w in snapshot.workers}
        fetched = {revision: self._models.get(revision) for revision in revisions}
        for revision, model in fetched.items():
            if model is None:
                fetched[revision] = await asyncio.to_thread(
                    Model, await controller.profile(revision)
                )
        self._models |= {revision: model for revision, model in fetched.items() if model}

    def _apply_snapshot(self, controller: str, snapshot: Snapshot) -> None:
        self._listed[controller] = {worker.id: worker for worker in snapshot.workers}
        self._known |= {model.name: model for model in snapshot.models}
        for worker in snapshot.workers:
            if link := self.links.get(worker.id):
                link.worker = worker
            else:
                link = self.links[worker.id] = Link(worker)
                self._tasks.create_task(self._maintain_link(link))
        self._reindex()

    async def _maintain_link(self, link: Link) -> None:
        """Keep a link connected while its worker is listed, and then remove it.

        An open connection is kept even if the controllers have forgotten the worker.
        """
        while self._is_listed(link.worker.id):
            if link.worker.state == "ready":
                await link.run()
            await asyncio.sleep(_RETRY_SECONDS if link.worker.state == "ready" else 0.05)
        del self.links[link.worker.id]
        self._reindex()

    def _is_listed(self, worker_id: str) -> bool:
        """Return whether any controller lists the worker.

        An unreachable controller's last snapshot is ignored while another controller answers.
        """
        heard = (self._listed.keys() - self._unreachable) or self._listed.keys()
        return any(worker_id in self._listed[controller] for controller in heard)

    def _reindex(self) -> None:
        """Rebuild the index of links by name, and drop the revisions that nothing uses."""
        self._links_by_name = defaultdict(list)
        for link in self.links.values():
            for name in link.worker.names:
                self._links_by_name[name].append(link)
        in_use = {model.revision for model in self._known.values()}
        in_use |= {link.worker.revision for link in self.links.values()}
        self._models = {revision: self._models[revision] for revision in in_use}
