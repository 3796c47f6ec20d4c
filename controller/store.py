"""Holds the controller's workers, reports, model names and profiles."""

import asyncio
from typing import Any, TypeVar

from msgspec import json

from corral.controller.backends import Backend, Command
from corral.protocol.membership import ModelInfo, Report, WorkerInfo
from corral.runtime.redis import KEY_PREFIX
from corral.runtime.waiting import wait_at_most

Leased = TypeVar("Leased", WorkerInfo, Report)

_MODELS = f"{KEY_PREFIX}:models"
_FORGOTTEN = f"{KEY_PREFIX}:forgotten"
_PROFILE = f"{KEY_PREFIX}:profile:"
_LEASED = {WorkerInfo: f"{KEY_PREFIX}:worker", Report: f"{KEY_PREFIX}:report"}


class Store:
    """The controller's state. A lease is the expiry of a key, and a set lists the leased ids."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._changed = asyncio.Event()

    async def leased(self, kind: type[Leased]) -> list[Leased]:
        """Return the workers, or the reports, whose lease has not run out."""
        prefix = _LEASED[kind]
        ids = [each.decode() for each in await self._read("SMEMBERS", f"{prefix}s")]
        records = await self._backend.execute(*(("GET", f"{prefix}:{each}") for each in ids))
        for record_id, record in zip(ids, records, strict=True):
            if not record:
                await self._backend.execute(("SREM", f"{prefix}s", record_id))
        return [json.decode(record, type=kind) for record in records if record]

    async def worker(self, worker_id: str) -> WorkerInfo | None:
        record = await self._read("GET", f"{_LEASED[WorkerInfo]}:{worker_id}")
        return json.decode(record, type=WorkerInfo) if record else None

    async def lease(self, record: WorkerInfo | Report, seconds: float) -> None:
        """Store a record for this long."""
        prefix, value = _LEASED[type(record)], json.encode(record)
        earlier, *_ = await self._backend.execute(
            ("GET", f"{prefix}:{record.id}"),
            ("PSETEX", f"{prefix}:{record.id}", int(seconds * 1000), value),
            ("SADD", f"{prefix}s", record.id),
        )
        if earlier != value:
            await self._change()

    async def remove_worker(self, worker_id: str) -> None:
        await self._change(("DEL", f"{_LEASED[WorkerInfo]}:{worker_id}"))

    async def models(self) -> list[ModelInfo]:
        return [json.decode(each, type=ModelInfo) for each in await self._read("HVALS", _MODELS)]

    async def put_model(self, model: ModelInfo) -> None:
        record = json.encode(model)
        await self._change(("HSET", _MODELS, model.name, record), ("SREM", _FORGOTTEN, model.name))

    async def forget(self, name: str) -> None:
        await self._change(("HDEL", _MODELS, name), ("SADD", _FORGOTTEN, name))

    async def forgotten(self) -> set[str]:
        return {name.decode() for name in await self._read("SMEMBERS", _FORGOTTEN)}

    async def revisions(self) -> set[str]:
        """Return the revisions whose profile is stored."""
        return {key.removeprefix(_PROFILE) for key in await self._backend.scan(_PROFILE)}

    async def has_profile(self, revision: str) -> bool:
        return bool(await self._read("EXISTS", _PROFILE + revision))

    async def profile(self, revision: str) -> bytes | None:
        profile: bytes | None = await self._read("GET", _PROFILE + revision)
        return profile

    async def put_profile(self, revision: str, profile: bytes) -> None:
        await self._backend.execute(("SET", _PROFILE + revision, profile))

    async def remove_profile(self, revision: str) -> None:
        await self._backend.execute(("DEL", _PROFILE + revision))

    async def wait_for_change(self, seconds: float) -> None:
        """Return when this controller changes workers, reports or models, or after `seconds`."""
        await wait_at_most(seconds, self._changed.wait())

    async def aclose(self) -> None:
        await self._backend.aclose()

    async def _read(self, command: str, key: str) -> Any:
        (result,) = await self._backend.execute((command, key))
        return result

    async def _change(self, *commands: Command) -> None:
        """Run the commands, and wake the watchers."""
        await self._backend.execute(*commands)
        self._changed.set()
        self._changed = asyncio.Event()
