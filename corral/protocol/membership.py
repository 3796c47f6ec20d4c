"""What workers tell the controller, and what it tells gateways."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from corral.protocol.features import STANDARD_FEATURES
from corral.protocol.wire import Adapter

HEARTBEAT_SECONDS = 1.0
LEASE_SECONDS = 6.0
WATCH_SECONDS = 20.0


class WorkerInfo(Struct, frozen=True):
    """A worker's registration. Every heartbeat repeats it, so an empty controller relearns it."""

    id: str
    url: str
    names: tuple[str, ...]
    engine: str
    state: Literal["loading", "ready", "draining"]
    revision: str
    sources: dict[str, str]
    """What the revision was made from, so that a refusal can say what differs."""
    generation: int
    context_length: int
    cache_tokens: int = 0
    """How many tokens its prefix cache holds."""
    content: str = ""
    """A digest of the model's content, which is the same for all commits and copies of it."""
    features: tuple[str, ...] = STANDARD_FEATURES
    adapters: tuple[Adapter, ...] = ()
    """Those of its --lora. Each is a model name that any worker of its pool may serve."""

    @property
    def identities(self) -> frozenset[str]:
        """Its revision and its content. Workers that share either one serve the same model."""
        return frozenset([self.revision, self.content or self.revision])

    def has_any(self, identities: frozenset[str]) -> bool:
        return self.revision in identities or self.content in identities


def same_model(identities: frozenset[str], workers: Iterable[WorkerInfo]) -> frozenset[str]:
    """Return a model's identities, with the others under which these workers know it."""
    return identities.union(*(w.identities for w in workers if w.has_any(identities)))


class ModelInfo(Struct, frozen=True):
    """A model's name, and the revision that it last stood for.

    It outlives the workers, so that tokens can still be counted without them.
    """

    name: str
    revision: str
    context_length: int
    created: int
    provisional: bool = False
    """No worker has been ready under this name, so it ends with the workers that are loading."""


class Snapshot(Struct, frozen=True):
    """All the models and workers that a controller knows at one moment."""

    version: str
    """A digest of the rest, so it means the same to every controller, restarted or not."""
    models: list[ModelInfo]
    workers: list[WorkerInfo]
    forgotten: list[str] = []
    """The names that were removed on purpose. Gateways keep any other that goes missing."""

    @property
    def revisions(self) -> set[str]:
        return {m.revision for m in self.models} | {w.revision for w in self.workers}
