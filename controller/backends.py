"""Where the controller's store keeps its keys: in Redis, or in its own memory."""

import math
import time
from collections import defaultdict
from typing import Any, Protocol

from corral.runtime.redis import asking_redis, connect

Command = tuple[str | bytes | int, ...]
"""One of Redis' commands, with its arguments."""


class Backend(Protocol):
    """The few of Redis' commands that the store needs."""

    async def execute(self, *commands: Command) -> list[Any]:
        """Run the commands as one transaction, and return their results."""

    async def scan(self, prefix: str) -> list[str]:
        """Return the keys of single values that start with `prefix`."""

    async def aclose(self) -> None: ...


class RedisBackend:
    """A Redis, which several controllers can share."""

    def __init__(self, url: str) -> None:
        self._redis: Any = connect(url)

    async def execute(self, *commands: Command) -> list[Any]:
        transaction = self._redis.pipeline()
        for command in commands:
            transaction.execute_command(*command)
        async with asking_redis():
            return list(await transaction.execute())

    async def scan(self, prefix: str) -> list[str]:
        async with asking_redis():
            return [key.decode() async for key in self._redis.scan_iter(f"{prefix}*", count=1000)]

    async def aclose(self) -> None:
        await self._redis.aclose()


class MemoryBackend:
    """The memory of a single controller."""

    def __init__(self) -> None:
        self._values: dict[Any, tuple[Any, float]] = {}
        """Each with the time at which it expires."""
        self._hashes = defaultdict[Any, dict[Any, Any]](dict)
        """Sets too, as hashes of their members."""

    async def execute(self, *commands: Command) -> list[Any]:
        return [self._execute(command) for command in commands]

    async def scan(self, prefix: str) -> list[str]:
        return [key for key in self._values if key.startswith(prefix)]

    async def aclose(self) -> None:
        self._values.clear()

    def _execute(self, command: Command) -> Any:
        match command:
            case "GET" | "EXISTS", key:
                value, expiry = self._values.get(key, (None, 0))
                if expiry > time.monotonic():
                    return value
                self._values.pop(key, None)
            case "SET", key, value:
                self._values[key] = value, math.inf
            case "PSETEX", key, int(milliseconds), value:
                self._values[key] = value, time.monotonic() + milliseconds / 1000
            case "DEL", key:
                self._values.pop(key, None)
            case "HSET", key, field, value:
                self._hashes[key][field] = value
            case "SADD", key, str(member):
                self._hashes[key][member] = member.encode()
            case "HDEL" | "SREM", key, field:
                self._hashes[key].pop(field, None)
            case "HVALS" | "SMEMBERS", key:
                return list(self._hashes[key].values())
            case _:
                raise ValueError(f"The store uses no such command: {command[0]!r}")
        return None
