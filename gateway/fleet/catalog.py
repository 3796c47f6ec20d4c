"""What the controllers have told a gateway: the names, the workers and their profiles."""

import asyncio
import logging
from collections.abc import Callable, Collection

from pydantic import ValidationError

from corral.errors import CorralError, first_line
from corral.gateway.prompt.model import Model
from corral.policy import Policy
from corral.protocol.controller_client import ControllerClient, UnreadableProfile
from corral.protocol.membership import ModelInfo, Snapshot

log = logging.getLogger(__name__)


_RETRY_SECONDS = 0.25


class Catalog:
    """The model names and the workers that the controllers list.

    A name that has had a ready worker stays until it is forgotten on purpose, because a controller
    may restart empty.
    """

    def __init__(self) -> None:
        self.models: dict[str, ModelInfo] = {}
        self.unreachable: set[str] = set()
        self.snapshots: dict[str, Snapshot] = {}
        """Each controller's latest."""
        self.policy: Policy | None = None
        """None until a controller has told of a cluster file."""
        self._policy_text = ""

    def update(self, controller: str, snapshot: Snapshot) -> None:
        self.unreachable.discard(controller)
        self.snapshots[controller] = snapshot
        current = self._current()
        forgotten = {name for each in current for name in each.forgotten}
        kept = [m for m in self.models.values() if not (m.provisional or m.name in forgotten)]
        listed = [model for each in (*current, snapshot) for model in each.models]
        provisional = [model for model in listed if model.provisional]
        established = [model for model in listed if not model.provisional]
        self.models = {model.name: model for model in (*provisional, *kept, *established)}
        if snapshot.policy and snapshot.policy != self._policy_text:
            self._read_policy(snapshot.policy)

    @property
    def file_errors(self) -> list[str]:
        return sorted({error for each in self._current() for error in each.file_errors})

    def lists_worker(self, worker_id: str) -> bool:
        return any(worker.id == worker_id for each in self._current() for worker in each.workers)

    def controllers_with(self, revision: str) -> list[str]:
        """Return the controllers that list a revision, the reachable ones first."""
        return [
            controller
            for controller in sorted(self.snapshots, key=self.unreachable.__contains__)
            if revision in self.snapshots[controller].revisions
        ]

    def _read_policy(self, text: str) -> None:
        self._policy_text = text
        try:
            self.policy = Policy.model_validate_json(text)
        except ValidationError:
            log.error("The cluster file is for a newer Corral. Upgrade this gateway to apply it.")

    def _current(self) -> list[Snapshot]:
        """Return the snapshots, without an unreachable controller's while another one answers."""
        heard = (self.snapshots.keys() - self.unreachable) or self.snapshots.keys()
        return [self.snapshots[controller] for controller in sorted(heard)]


class Revisions:
    """Each revision in use is in `models`, or in `faults`, or is still loading."""

    def __init__(
        self, sources: Callable[[str], list[ControllerClient]], on_loaded: Callable[[], None]
    ) -> None:
        self.models: dict[str, Model] = {}
        self.faults: dict[str, str] = {}
        """Why this gateway cannot use a revision."""
        self._sources = sources
        """Returns the controllers that list a revision."""
        self._on_loaded = on_loaded
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._one_at_a_time = asyncio.Lock()

    @property
    def is_loading(self) -> bool:
        return bool(self._loading)

    def is_settled(self, revision: str) -> bool:
        return revision in self.models or revision in self.faults

    def keep_only(self, revisions: Collection[str]) -> None:
        """Start loading those of the revisions that are new, and free all others."""
        self.models = {key: model for key, model in self.models.items() if key in revisions}
        self.faults = {key: fault for key, fault in self.faults.items() if key in revisions}
        for revision in self._loading.keys() - revisions:
            self._loading.pop(revision).cancel()
        for revision in {*revisions}.difference(self.models, self.faults, self._loading):
            self._loading[revision] = asyncio.create_task(self._load(revision))

    async def _load(self, revision: str) -> None:
        try:
            while (model := await self._try_to_load(revision)) is None:
                await asyncio.sleep(_RETRY_SECONDS)
            self.models[revision] = model
            if model.can_chat:
                replies = model.builder(with_tools=True).replies
                log.info(
                    "Tools of revision %s: %s (%s).", revision, replies.summary, replies.origin
                )
        except Exception as error:  # A profile is a stranger's tokenizer and templates.
            self.faults[revision] = first_line(error)[:500]
            unexpected = not isinstance(error, CorralError)
            log.error("Revision %s is unusable: %s", revision, error, exc_info=unexpected)
        del self._loading[revision]
        self._on_loaded()

    async def _try_to_load(self, revision: str) -> Model | None:
        """Return the revision's model, or None if no controller gives its profile just now."""
        for controller in self._sources(revision):
            try:
                profile = await controller.profile(revision)
            except UnreadableProfile:
                raise
            except CorralError:
                continue
            async with self._one_at_a_time:  # Or models that share a tokenizer would each build it.
                return await asyncio.to_thread(Model, profile)
        return None
