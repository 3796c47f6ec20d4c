"""Stores responses, for `previous_response_id` to continue from. Each key sees only its own."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from cachetools import TTLCache
from msgspec import DecodeError, Struct, json

from corral.errors import NotFound, StoreUnavailable, Unavailable, quote
from corral.runtime.redis import KEY_PREFIX, asking_redis

if TYPE_CHECKING:
    from redis.asyncio import Redis

log = logging.getLogger(__name__)

T = TypeVar("T")

# Beside the records, Redis holds for each owner a list of their names, oldest first (KEYS[2]), and
# a hash of their sizes with the total (KEYS[3]).
_FORGET = """
local function forget(name)
    redis.call('LREM', KEYS[2], 1, name)
    local size = redis.call('HGET', KEYS[3], name)
    if size then
        redis.call('HDEL', KEYS[3], name)
        redis.call('HINCRBY', KEYS[3], 'total', -size)
    end
    return redis.call('DEL', name)
end
"""
_DELETE = _FORGET + "return forget(KEYS[1])"
_PUT = (
    _FORGET
    + """
local record, room, seconds = ARGV[1], tonumber(ARGV[2]), ARGV[3]
while redis.call('LLEN', KEYS[2]) > 0
    and (redis.call('HGET', KEYS[3], 'total') or 0) + #record > room do
    forget(redis.call('LINDEX', KEYS[2], 0))
end
redis.call('SET', KEYS[1], record, 'EX', seconds)
redis.call('RPUSH', KEYS[2], KEYS[1])
redis.call('HSET', KEYS[3], KEYS[1], #record)
redis.call('HINCRBY', KEYS[3], 'total', #record)
redis.call('EXPIRE', KEYS[2], seconds)
redis.call('EXPIRE', KEYS[3], seconds)
"""
)


class Record(Struct):
    """A stored response, with the input that led to it."""

    version: Literal[1]
    response: dict[str, Any]
    input: list[dict[str, Any]]
    """The whole conversation before it, so that it does not depend on older records."""


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Return an output item's id. It holds the response's id, so finding it needs no index."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class ResponseStore:
    """Keeps responses in Redis if there is one.

    A response that cannot be written there is kept in memory, where only this gateway finds it.
    """

    def __init__(self, redis: "Redis | None", room: int, seconds: int) -> None:
        self._redis = redis
        self.room, self._seconds = room, seconds
        self._local = defaultdict[str, TTLCache[str, bytes]](
            lambda: TTLCache(room, seconds, getsizeof=len)
        )

    async def put(self, owner: str, record: Record) -> bool:
        """Store a record. Return False if it is larger than all of the owner's room."""
        response_id, encoded = record.response["id"], json.encode(record)
        if len(encoded) > self.room:
            return False
        if self._redis:
            try:
                await self._run(_PUT, owner, response_id, encoded, self.room, self._seconds)
                return True
            except StoreUnavailable:
                log.warning("Redis did not take a response, so only this gateway has it")
        self._local[owner][response_id] = encoded
        return True

    async def get(self, owner: str, response_id: str, param: str) -> Record:
        encoded: bytes | str | None = self._local[owner].get(response_id)
        if encoded is None and self._redis:
            encoded = await _await_redis(self._redis.get(_keys(owner, response_id)[0]))
        if encoded is None:
            raise self._missing(response_id, param)
        try:
            return json.decode(encoded, type=Record)
        except DecodeError as error:
            raise StoreUnavailable(
                f"{response_id} was stored in a format that this gateway does not know."
            ) from error

    async def get_items(self, owner: str, wanted: dict[str, str]) -> dict[str, dict[str, Any]]:
        """Look up output items, given and returned by the request field that names each.

        Each record is read only once.
        """
        outputs: dict[str, dict[str, Any]] = {}
        items = {}
        for param, name in wanted.items():
            response_id = f"resp_{name.partition('_')[2].rpartition('_')[0]}"
            try:
                if response_id not in outputs:
                    record = await self.get(owner, response_id, param)
                    outputs[response_id] = {item["id"]: item for item in record.response["output"]}
                    await asyncio.sleep(0)  # Records can be large, and streams are waiting.
                items[param] = outputs[response_id][name]
            except (NotFound, KeyError):
                raise self._missing(name, param) from None
        return items

    async def delete(self, owner: str, response_id: str) -> None:
        was_here = self._local[owner].pop(response_id, None) is not None
        try:
            was_shared = self._redis and await self._run(_DELETE, owner, response_id)
        except StoreUnavailable:
            if not was_here:
                raise
        if not (was_here or was_shared):
            raise self._missing(response_id, "response_id")

    async def _run(self, script: str, owner: str, response_id: str, *arguments: Any) -> Any:
        assert self._redis
        return await _await_redis(
            self._redis.register_script(script)(_keys(owner, response_id), arguments)
        )

    def _missing(self, wanted: str, param: str) -> NotFound:
        rule = (
            f"Responses are kept for the key that made them, for {self._seconds} seconds "
            f"(--store-seconds) and within {self.room} bytes (--store-bytes)."
            if self.room
            else "This gateway stores none: --store-bytes is 0, or it has copies and no Redis."
        )
        return NotFound(f"{param} is {quote(wanted)}, which is not stored. {rule}", param=param)


def _keys(owner: str, response_id: str) -> list[str]:
    return [f"{KEY_PREFIX}:responses:{owner}:{end}" for end in (f"id:{response_id}", "age", "size")]


async def _await_redis(request: Awaitable[T]) -> T:
    """Await a Redis call. Raise `StoreUnavailable` if it fails or takes too long."""
    try:
        async with asking_redis():
            return await request
    except Unavailable as error:
        raise StoreUnavailable(
            "Redis, which holds the stored responses, does not answer."
        ) from error
