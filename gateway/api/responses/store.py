"""Stores responses, for `previous_response_id` to continue from. Each key sees only its own."""

import asyncio
import itertools
import logging
import secrets
from collections import defaultdict
from typing import TYPE_CHECKING, Any, Literal

from cachetools import TTLCache
from msgspec import DecodeError, Struct, json

from corral.errors import NotFound, StoreUnavailable, quote
from corral.gateway.api.responses import sql_records
from corral.gateway.api.responses.redis_records import RedisRecords
from corral.runtime.database import Database

if TYPE_CHECKING:
    from redis.asyncio import Redis

log = logging.getLogger(__name__)

# The longest that a reply waits for the database. It then goes out, and is stored later.
_WRITE_SECONDS = 0.5
_SAVED_AT_ONCE = 100
_BACKGROUND_PREFIX = "resp_bg"


class StoredResponse(Struct):
    """A stored response, with the input that led to it."""

    version: Literal[1]
    response: dict[str, Any]
    input: list[dict[str, Any]]
    """The whole conversation before it, so that it does not depend on older records."""


def new_response_id(*, in_background: bool = False) -> str:
    return (_BACKGROUND_PREFIX if in_background else "resp_") + secrets.token_hex(16)


def is_background(response_id: str) -> bool:
    return response_id.startswith(_BACKGROUND_PREFIX)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Return an output item's id. It holds the response's id, so finding it needs no index."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class ResponseStore:
    """Keeps responses in Redis if there is one, and otherwise in the database.

    A response that cannot be written there is kept in memory, where only this gateway finds it.
    Background responses are always in the database.
    """

    def __init__(self, redis: "Redis | None", database: Database, room: int, seconds: int) -> None:
        self.room, self.seconds = room, seconds
        self._database = database
        self._redis = RedisRecords(redis, room, seconds) if redis else None
        self._local = defaultdict[str, TTLCache[str, bytes]](
            lambda: TTLCache(room, seconds, getsizeof=len)
        )
        self._unsaved: dict[tuple[str, str], None] = {}
        self._saving = asyncio.Lock()
        self._is_stuck = False
        """A write is overdue, so replies do not wait for theirs."""
        self._saves: set[asyncio.Task[None]] = set()

    async def put(self, owner: str, record: StoredResponse) -> bool:
        """Store a record. Return False if it is larger than all of the owner's room."""
        response_id, encoded = record.response["id"], json.encode(record)
        if len(encoded) > self.room:
            return False
        if self._redis:
            try:
                await self._redis.put(owner, response_id, encoded)
                return True
            except StoreUnavailable:
                log.warning("Redis did not take a response, so only this gateway has it")
        self._local[owner][response_id] = encoded
        if self._database.exists and not self._redis:
            self._unsaved[owner, response_id] = None
            if self._database.is_up and not self._is_stuck:
                saving = asyncio.create_task(self.save())
                self._saves.add(saving)
                saving.add_done_callback(self._saves.discard)
                self._is_stuck = not (await asyncio.wait([saving], timeout=_WRITE_SECONDS))[0]
        return True

    async def save(self) -> None:
        """Move the responses that wait in memory to the database, if it takes them."""
        async with self._saving:
            while keys := list(itertools.islice(self._unsaved, _SAVED_AT_ONCE)):
                held = [(*key, self._local[key[0]].get(key[1])) for key in keys]
                try:
                    await self._database.write(sql_records.put, held, self.room, self.seconds)
                except StoreUnavailable:
                    self._unsaved = {(o, i): None for o, i in self._unsaved if i in self._local[o]}
                    return
                for owner, response_id in keys:
                    del self._unsaved[owner, response_id]
                    self._local[owner].pop(response_id, None)
            self._is_stuck = False

    async def get_response(self, owner: str, response_id: str) -> dict[str, Any]:
        """Return a response alone. Clients poll those in the background, whose input may be big."""
        return (await self.get(owner, response_id, "response_id", needs_input=False)).response

    async def get(
        self, owner: str, response_id: str, param: str, *, needs_input: bool = True
    ) -> StoredResponse:
        database = self._database.for_request(owner)
        encoded: bytes | str | None = self._local[owner].get(response_id)
        if encoded is None:
            if is_background(response_id) and self._database.exists:
                read = sql_records.get_background
                encoded = await database.read(read, owner, response_id, needs_input)
            elif self._redis:
                encoded = await self._redis.get(owner, response_id)
            elif self._database.exists:
                encoded = await database.read(sql_records.get, owner, response_id)
        if encoded is None:
            raise self.missing(response_id, param)
        try:
            return json.decode(encoded, type=StoredResponse)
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
                raise self.missing(name, param) from None
        return items

    async def delete(self, owner: str, response_id: str) -> None:
        """Delete a response that did not run in the background."""
        was_here = self._local[owner].pop(response_id, None) is not None
        was_shared = False
        try:
            if self._redis:
                was_shared = await self._redis.delete(owner, response_id)
            elif self._database.exists:
                database = self._database.for_request(owner)
                was_shared = await database.write(sql_records.delete, owner, response_id)
        except StoreUnavailable:
            if not was_here:
                raise
        if not (was_here or was_shared):
            raise self.missing(response_id, "response_id")

    def missing(self, wanted: str, param: str) -> NotFound:
        rule = (
            f"Responses are kept for the key that made them, for {self.seconds} seconds "
            f"(--store-seconds) and within {self.room} bytes (--store-bytes)."
            if self.room
            else "This gateway stores none: --store-bytes is 0, or its copies share no store."
        )
        return NotFound(f"{param} is {quote(wanted)}, which is not stored. {rule}", param=param)
