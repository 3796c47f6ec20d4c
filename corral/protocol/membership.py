"""What workers tell the controller, and what it tells gateways."""

from typing import Literal

from msgspec import Struct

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


class ModelInfo(Struct, frozen=True):
    """A model's name, and the revision that it last stood for.

    It outlives the workers, so that tokens can still be counted without them.
    """

    name: str
    revision: str
    context_length: int
    created: int


class Snapshot(Struct, frozen=True):
    """All the models and workers that a controller knows at one moment."""

    version: str
    """A digest of the rest, so it means the same to every controller, restarted or not."""
    models: list[ModelInfo]
    workers: list[WorkerInfo]
