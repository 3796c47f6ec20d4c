"""Brings jobs' charges to Redis exactly once, although no transaction spans it and the database.

A job stores a receipt with its result, and then tells Redis. If its gateway dies in between, any
other finds the receipt. Redis remembers the receipts that it has counted.
"""

import time
from collections.abc import Collection, Mapping

from msgspec import json
from sqlalchemy import Connection, delete, insert, select

from corral.gateway.accounts.counts import Count
from corral.gateway.accounts.redis_counts import RedisCounts
from corral.gateway.storage.tables import receipts
from corral.runtime.database import Queries

_AT_ONCE = 500


def add_receipt(connection: Connection, receipt: str, amounts: Mapping[Count, int]) -> None:
    row = {"id": receipt, "amounts": json.encode(list(amounts.items())), "created": time.time()}
    connection.execute(insert(receipts), row)


async def settle_receipts(database: Queries, redis: RedisCounts) -> None:
    """Tell Redis of the stored receipts, and delete them."""
    while stored := await database.read(_read_receipts):
        for receipt, amounts in stored.items():
            await redis.add_once(receipt, amounts)
        await database.write(_delete_receipts, stored)
        await redis.forget(stored)
        if len(stored) < _AT_ONCE:
            return


def _read_receipts(connection: Connection) -> dict[str, dict[Count, int]]:
    """Return receipts with those of their amounts whose window may still be open."""
    found = {}
    for row in connection.execute(select(receipts).limit(_AT_ONCE)):
        amounts = json.decode(row.amounts, type=list[tuple[Count, int]])
        age = time.time() - row.created
        found[row.id] = {count: amount for count, amount in amounts if age < count.seconds}
    return found


def _delete_receipts(connection: Connection, ids: Collection[str]) -> None:
    connection.execute(delete(receipts).where(receipts.c.id.in_(list(ids))))
