"""Loads the profiles that controllers list, each by itself, so that a bad one harms no other."""

import asyncio
import logging
from collections.abc import Callable, Collection

from corral.errors import CorralError, first_line
from corral.gateway.prompt.model import Model
from corral.protocol.controller_client import ControllerClient, UnreadableProfile

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25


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
