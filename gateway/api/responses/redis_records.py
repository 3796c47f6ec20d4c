"""Stored responses in Redis."""

import random
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, TypeVar

from corral.errors import StoreUnavailable, Unavailable
from corral.runtime.redis import KEY_PREFIX, asking_redis

if TYPE_CHECKING:
    from redis.asyncio import Redis

T = TypeVar("T")

# Beside the records, Redis holds for each owner a list of their names, oldest first (KEYS[2]), and
# a hash of their sizes with the total (KEYS[3]). Short of memory, it may evict any of these.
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
local record, room, seconds, chance = ARGV[1], tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])
local function count() return redis.call('LLEN', KEYS[2]) end
local function is_full()
    return count() > 0 and (redis.call('HGET', KEYS[3], 'total') or 0) + #record > room
end
local function note(name, size)
    redis.call('RPUSH', KEYS[2], name)
    redis.call('HSET', KEYS[3], name, size)
    redis.call('HINCRBY', KEYS[3], 'total', size)
end
local function recount()
    local has_list, kept = count() > 0, {}
    local names = has_list and redis.call('LRANGE', KEYS[2], 0, -1) or redis.call('HKEYS', KEYS[3])
    for place, name in ipairs(names) do
        local size = name == 'total' and 0 or redis.call('STRLEN', name)
        local rank = has_list and place or redis.call('PTTL', name)
        if size > 0 then kept[#kept + 1] = {name, size, rank} end
    end
    table.sort(kept, function(a, b) return a[3] < b[3] end)
    redis.call('DEL', KEYS[2], KEYS[3])
    for _, each in ipairs(kept) do note(each[1], each[2]) end
end

if count() ~= math.max(redis.call('HLEN', KEYS[3]) - 1, 0) then recount() end
if is_full() then
    -- Looking at every record would stall Redis, so each write looks at a hundred.
    local start = math.floor(chance * math.ceil(count() / 100)) * 100
    for _, name in ipairs(redis.call('LRANGE', KEYS[2], start, start + 99)) do
        if redis.call('EXISTS', name) == 0 then forget(name) end
    end
end
while is_full() do forget(redis.call('LINDEX', KEYS[2], 0)) end
redis.call('SET', KEYS[1], record, 'EX', seconds)
note(KEYS[1], #record)
redis.call('EXPIRE', KEYS[2], seconds)
redis.call('EXPIRE', KEYS[3], seconds)
"""
)


class RedisRecords:
    """Keeps each owner's records within its room. The oldest make way."""

    def __init__(self, redis: "Redis", room: int, seconds: int) -> None:
        self._redis = redis
        self._room, self._seconds = room, seconds

    async def put(self, owner: str, response_id: str, record: bytes) -> None:
        await self._run(
            _PUT, owner, response_id, record, self._room, self._seconds, random.random()
        )

    async def get(self, owner: str, response_id: str) -> bytes | str | None:
        return await _await_redis(self._redis.get(_keys(owner, response_id)[0]))

    async def delete(self, owner: str, response_id: str) -> bool:
        return bool(await self._run(_DELETE, owner, response_id))

    async def _run(self, script: str, owner: str, response_id: str, *arguments: Any) -> Any:
        return await _await_redis(
            self._redis.register_script(script)(_keys(owner, response_id), arguments)
        )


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
