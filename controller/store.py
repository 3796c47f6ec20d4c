"""The interface to the controller's state, and its in-memory implementation."""

import asyncio
import time
from typing import Protocol, TypeVar

from corral.protocol.membership import ModelInfo, Report, WorkerInfo
from corral.runtime.waiting import wait_at_most

Leased = TypeVar("Leased", WorkerInfo, Report)


class Store(Protocol):
    """Holds the controller's workers, reports, model names and profiles."""

    async def workers(self) -> list[WorkerInfo]:
        """Return the workers whose lease has not run out."""

    async def worker(self, worker_id: str) -> WorkerInfo | None: ...

    async def put_worker(self, worker: WorkerInfo, lease: float) -> None: ...

    async def remove_worker(self, worker_id: str) -> None: ...

    async def reports(self) -> list[Report]:
        """Return the reports whose lease has not run out."""

    async def put_report(self, report: Report, lease: float) -> None: ...

    async def models(self) -> list[ModelInfo]: ...

    async def put_model(self, model: ModelInfo) -> None:
        """Store a model, and take its name out of `forgotten`."""

    async def forget(self, name: str) -> None:
        """Remove a model, and add its name to `forgotten`."""

    async def forgotten(self) -> set[str]: ...

    async def revisions(self) -> set[str]:
        """Return the revisions whose profile is stored."""

    async def has_profile(self, revision: str) -> bool: ...

    async def profile(self, revision: str) -> bytes | None: ...

    async def put_profile(self, revision: str, profile: bytes) -> None: ...

    async def remove_profile(self, revision: str) -> None: ...

    async def wait_for_change(self, seconds: float) -> None:
        """Return when workers or models change, or after `seconds`. Expiry need not wake it."""

    async def aclose(self) -> None: ...


class MemoryStore:
    """A `Store` in the memory of a single controller."""

    def __init__(self) -> None:
        self._workers: dict[str, tuple[WorkerInfo, float]] = {}
        self._reports: dict[str, tuple[Report, float]] = {}
        self._models: dict[str, ModelInfo] = {}
        self._forgotten: set[str] = set()
        self._profiles: dict[str, bytes] = {}
        self._changed = asyncio.Event()

    async def workers(self) -> list[WorkerInfo]:
        return _unexpired(self._workers)

    async def worker(self, worker_id: str) -> WorkerInfo | None:
        worker, expiry = self._workers.get(worker_id, (None, 0))
        return worker if expiry > time.monotonic() else None

    async def put_worker(self, worker: WorkerInfo, lease: float) -> None:
        self._put_leased(self._workers, worker, lease)

    async def remove_worker(self, worker_id: str) -> None:
        if self._workers.pop(worker_id, None):
            self._notify_watchers()

    async def reports(self) -> list[Report]:
        return _unexpired(self._reports)

    async def put_report(self, report: Report, lease: float) -> None:
        self._put_leased(self._reports, report, lease)

    async def models(self) -> list[ModelInfo]:
        return list(self._models.values())

    async def put_model(self, model: ModelInfo) -> None:
        self._models[model.name] = model
        self._forgotten.discard(model.name)
        self._notify_watchers()

    async def forget(self, name: str) -> None:
        self._models.pop(name, None)
        self._forgotten.add(name)
        self._notify_watchers()

    async def forgotten(self) -> set[str]:
        return set(self._forgotten)

    async def revisions(self) -> set[str]:
        return set(self._profiles)

    async def has_profile(self, revision: str) -> bool:
        return revision in self._profiles

    async def profile(self, revision: str) -> bytes | None:
        return self._profiles.get(revision)

    async def put_profile(self, revision: str, profile: bytes) -> None:
        self._profiles[revision] = profile

    async def remove_profile(self, revision: str) -> None:
        self._profiles.pop(revision, None)

    async def wait_for_change(self, seconds: float) -> None:
        await wait_at_most(seconds, self._changed.wait())

    async def aclose(self) -> None:
        """Do nothing, because this store holds nothing outside the process."""

    def _put_leased(
        self, leases: dict[str, tuple[Leased, float]], record: Leased, lease: float
    ) -> None:
        previous = leases.get(record.id)
        leases[record.id] = record, time.monotonic() + lease
        if previous is None or previous[0] != record:
            self._notify_watchers()

    def _notify_watchers(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _unexpired(leases: dict[str, tuple[Leased, float]]) -> list[Leased]:
    """Remove the records whose lease has run out, and return the others."""
    now = time.monotonic()
    for key in [key for key, (_, expiry) in leases.items() if expiry <= now]:
        del leases[key]
    return [record for record, _ in leases.values()]
