"""The controller's state in Redis, so that several controllers can share it."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec import json

from corral.controller.store import Leased
from corral.protocol.membership import ModelInfo, Report, WorkerInfo
from corral.runtime.redis import KEY_PREFIX, asking_redis, connect

_WORKER_IDS = f"{KEY_PREFIX}:workers"
_REPORT_IDS = f"{KEY_PREFIX}:reports"
_MODELS = f"{KEY_PREFIX}:models"
_FORGOTTEN = f"{KEY_PREFIX}:forgotten"


class RedisStore:
    """A `Store` in Redis. A lease is the expiry of a key."""

    def __init__(self, url: str) -> None:
        self._redis: Any = connect(url)

    async def workers(self) -> list[WorkerInfo]:
        return await self._unexpired(_WORKER_IDS, _worker_key, WorkerInfo)

    async def worker(self, worker_id: str) -> WorkerInfo | None:
        async with asking_redis():
            record = await self._redis.get(_worker_key(worker_id))
        return json.decode(record, type=WorkerInfo) if record else None

    async def put_worker(self, worker: WorkerInfo, lease: float) -> None:
        await self._put_leased(_WORKER_IDS, _worker_key, worker, lease)

    async def remove_worker(self, worker_id: str) -> None:
        async with asking_redis():
            await self._redis.delete(_worker_key(worker_id))

    async def reports(self) -> list[Report]:
        return await self._unexpired(_REPORT_IDS, _report_key, Report)

    async def put_report(self, report: Report, lease: float) -> None:
        await self._put_leased(_REPORT_IDS, _report_key, report, lease)

    async def models(self) -> list[ModelInfo]:
        async with asking_redis():
            return [
                json.decode(record, type=ModelInfo) for record in await self._redis.hvals(_MODELS)
            ]

    async def put_model(self, model: ModelInfo) -> None:
        async with asking_redis():
            both = self._redis.pipeline().hset(_MODELS, model.name, json.encode(model))
            await both.srem(_FORGOTTEN, model.name).execute()

    async def forget(self, name: str) -> None:
        async with asking_redis():
            await self._redis.pipeline().hdel(_MODELS, name).sadd(_FORGOTTEN, name).execute()

    async def forgotten(self) -> set[str]:
        async with asking_redis():
            return {name.decode() for name in await self._redis.smembers(_FORGOTTEN)}

    async def revisions(self) -> set[str]:
        async with asking_redis():
            keys = self._redis.scan_iter(_profile_key("*"), count=1000)
            return {key.decode().removeprefix(_profile_key("")) async for key in keys}

    async def has_profile(self, revision: str) -> bool:
        async with asking_redis():
            return bool(await self._redis.exists(_profile_key(revision)))

    async def profile(self, revision: str) -> bytes | None:
        async with asking_redis():
            profile: bytes | None = await self._redis.get(_profile_key(revision))
        return profile

    async def put_profile(self, revision: str, profile: bytes) -> None:
        async with asking_redis():
            await self._redis.set(_profile_key(revision), profile)

    async def remove_profile(self, revision: str) -> None:
        async with asking_redis():
            await self._redis.delete(_profile_key(revision))

    async def wait_for_change(self, seconds: float) -> None:
        """Only sleep: watches poll four times a second, which is soon enough."""
        await asyncio.sleep(seconds)

    async def aclose(self) -> None:
        await self._redis.aclose()

    async def _unexpired(
        self, index: str, key_of: Callable[[str], str], kind: type[Leased]
    ) -> list[Leased]:
        """Return the records whose ids are in the set `index`, and remove the ids of the rest."""
        async with asking_redis():
            ids = [each.decode() for each in await self._redis.smembers(index)]
            records = await self._redis.mget(map(key_of, ids)) if ids else []
            if expired := [each for each, record in zip(ids, records, strict=True) if not record]:
                await self._redis.srem(index, *expired)
        return [json.decode(record, type=kind) for record in records if record]

    async def _put_leased(
        self, index: str, key_of: Callable[[str], str], record: Leased, lease: float
    ) -> None:
        async with asking_redis():
            both = self._redis.pipeline().set(
                key_of(record.id), json.encode(record), px=int(lease * 1000)
            )
            await both.sadd(index, record.id).execute()


def _worker_key(worker_id: str) -> str:
    return f"{KEY_PREFIX}:worker:{worker_id}"


def _report_key(report_id: str) -> str:
    return f"{KEY_PREFIX}:report:{report_id}"


def _profile_key(revision: str) -> str:
    return f"{KEY_PREFIX}:profile:{revision}"
