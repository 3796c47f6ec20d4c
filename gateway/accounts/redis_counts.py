"""Shares quotas' counts through Redis."""

import secrets
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from corral.gateway.accounts.counts import RESERVATION_SECONDS, Count, Spent
from corral.gateway.storage.tables import upgraded_name
from corral.quotas import Unit
from corral.runtime.redis import KEY_PREFIX

_SPENT = f"{KEY_PREFIX}:spent:"
_RECEIPT = f"{KEY_PREFIX}:receipt:"
_FIRST_VERSION = f"{KEY_PREFIX}:quota:"
_RECEIPT_SECONDS = 86400
# A gateway may have read a receipt just before another deleted it.
_LAST_RECEIPT_SECONDS = 60
# The first key is the receipt, and each further one has its amount and its window's seconds.
_ADD_ONCE = """
if redis.call("SET", KEYS[1], 1, "NX", "EX", ARGV[1]) then
    for index = 2, #KEYS do
        redis.call("SET", KEYS[index], 0, "NX", "EX", ARGV[2 * index - 1])
        redis.call("INCRBY", KEYS[index], ARGV[2 * index - 2])
    end
end
"""


class RedisCounts:
    """Counts in Redis. What Redis misses while it is away is added when it is back."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._gateway_id = secrets.token_hex(8).encode()
        self._missed = Counter[tuple[Count, float]]()
        self._scan_cursor: int | None = 0
        """How far the search for keys of the first version has got. None once it has ended."""

    def note_missed(self, count: Count, amount: int, expires: float) -> None:
        self._missed[count, expires] += amount

    async def add(self, amounts: Mapping[Count, int]) -> dict[Count, Spent]:
        """Add amounts, which may be zero, and return the totals."""
        await self._upgrade()
        await self._catch_up()
        steps, now = self._redis.pipeline(), time.time()
        for count, amount in amounts.items():
            if amount:
                _queue_addition(steps, count.name, amount, count.seconds)
        for count in amounts:
            steps.get(_SPENT + count.name).pttl(_SPENT + count.name)
        replies = (await steps.execute())[-2 * len(amounts) :]
        totals = {}
        for count, total, milliseconds in zip(amounts, replies[::2], replies[1::2], strict=True):
            seconds = milliseconds / 1000 if total else count.seconds
            totals[count] = Spent(int(total or 0), now + seconds)
        return totals

    async def add_once(self, receipt: str, amounts: Mapping[Count, int]) -> None:
        """Add amounts, unless any gateway has added those of this receipt."""
        keys = [_RECEIPT + receipt, *(_SPENT + count.name for count in amounts)]
        values = [value for count, amount in amounts.items() for value in (amount, count.seconds)]
        await self._redis.eval(_ADD_ONCE, len(keys), *keys, _RECEIPT_SECONDS, *values)

    async def forget(self, receipts: Iterable[str]) -> None:
        """Let Redis drop receipts that the database no longer has."""
        steps = self._redis.pipeline()
        for receipt in receipts:
            steps.expire(_RECEIPT + receipt, _LAST_RECEIPT_SECONDS)
        await steps.execute()

    async def share_reserved(self, owner: str, unit: Unit, amount: int) -> int:
        name, now = f"{KEY_PREFIX}:reserved:{owner}/{unit}", time.time()
        steps = self._redis.pipeline().hset(name, self._gateway_id, f"{amount} {now}")
        *_, entries = await steps.expire(name, RESERVATION_SECONDS).hgetall(name).execute()
        del entries[self._gateway_id]
        reserved = 0
        for gateway_id, entry in entries.items():
            held, written_at = entry.split()
            if now - float(written_at) < RESERVATION_SECONDS:
                reserved += int(held)
            else:
                await self._redis.hdel(name, gateway_id)
        return reserved

    async def _catch_up(self) -> None:
        while self._missed:
            (count, expires), amount = self._missed.popitem()
            if expires > time.time():
                steps = self._redis.pipeline()
                _queue_addition(steps, count.name, amount, expires - time.time())
                try:
                    await steps.execute()
                except BaseException:
                    self.note_missed(count, amount, expires)
                    raise

    async def _upgrade(self) -> None:
        """Move the counts that an earlier release has left to today's names."""
        while self._scan_cursor is not None:
            cursor, keys = await self._redis.scan(self._scan_cursor, f"{_FIRST_VERSION}*", 1000)
            for key in keys:
                taking = self._redis.pipeline().get(key).pttl(key).delete(key)
                amount, milliseconds, _ = await taking.execute()
                if amount and milliseconds > 0:
                    steps = self._redis.pipeline()
                    name = upgraded_name(key.decode().removeprefix(_FIRST_VERSION))
                    _queue_addition(steps, name, int(amount), milliseconds / 1000)
                    await steps.execute()
            self._scan_cursor = cursor or None


def _queue_addition(steps: Any, name: str, amount: int, seconds: float) -> None:
    """Add to a count. If it has no window yet, that lasts for `seconds`."""
    steps.set(_SPENT + name, 0, px=max(round(seconds * 1000), 1), nx=True)
    steps.incrby(_SPENT + name, amount)
