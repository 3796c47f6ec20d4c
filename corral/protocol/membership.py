"""What the controller is told, and what it tells gateways."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from corral.protocol.wire import Adapter

API_PREFIX = "/v2"
"""Of the controller's routes. It changes when processes of two releases cannot serve together."""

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
    quantization: str = ""
    """That of a remote server's weights, which is known only once the worker is ready."""
    features: tuple[str, ...] = ()
    adapters: tuple[Adapter, ...] = ()
    """Those of its --lora. Each is a model name that any worker of its pool may serve."""

    @property
    def all_names(self) -> tuple[str, ...]:
        """Its model's names and its adapters'."""
        return (*self.names, *(adapter.name for adapter in self.adapters))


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
    adapter: Adapter | None = None
    base: str = ""
    """For an adapter: the name whose workers serve it."""
    on_demand: bool = False
    """A request that finds no worker waits, and one is started for it."""
    error: str = ""
    """Why its worker failed to load, until that is tried again."""


def fingerprint(revision: str, adapter: Adapter | None) -> str:
    """Return what a name's answers come from: its revision, and its adapter if it has one."""
    return f"{revision}+{adapter.digest[:16]}" if adapter else revision


def models_of(
    names: Sequence[str], adapters: Iterable[Adapter], first: ModelInfo
) -> list[ModelInfo]:
    """Return a copy of `first` for each name of a model, and for each of its adapters."""
    return [
        *(replace(first, name=name) for name in names),
        *(replace(first, name=each.name, adapter=each, base=first.name) for each in adapters),
    ]


class Report(Struct, frozen=True):
    """What a gateway, or whatever runs a cluster file, tells the controller. It has a lease."""

    id: str
    declared: list[ModelInfo] = []
    """The cluster file's models, which exist whether or not they have a worker."""
    waiting: dict[str, int] = {}
    """How many of a gateway's requests wait for each name to be loaded."""
    file_errors: list[str] = []
    """Why the cluster file is not, or not wholly, in force."""
    policy: str = ""
    """The cluster file's `Policy` as JSON."""
    policy_time: float = 0
    """When that was applied. The report of a process that was replaced lasts a little longer."""


class Snapshot(Struct, frozen=True):
    """All the models and workers that a controller knows at one moment."""

    version: str
    """A digest of the rest, so it means the same to every controller, restarted or not."""
    models: list[ModelInfo]
    workers: list[WorkerInfo]
    forgotten: list[str] = []
    """The names that were removed on purpose. Gateways keep any other that goes missing."""
    waiting: dict[str, int] = {}
    """How many requests wait for each name to be loaded, over all gateways."""
    file_errors: list[str] = []
    policy: str = ""
    """The newest that a report has. Without one, gateways keep the last."""

    @property
    def revisions(self) -> set[str]:
        return {m.revision for m in self.models} | {w.revision for w in self.workers}
