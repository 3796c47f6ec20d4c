"""Gateways with a database of the test's choice."""

import asyncio
import contextlib

from sqlalchemy import text

from corral.gateway.storage import schema
from corral.runtime.database import Database
from corral.settings import GatewaySettings, from_flat
from harness.api import Api
from tests.support import models
from tests.support.scripted import Stack


@contextlib.contextmanager
def gateway_on(database, profile=None, worker=None, **settings):
    """A gateway and a scripted worker for the model `smol`. `settings` are flat, as flags are."""
    with Stack(from_flat(GatewaySettings, {"database": database, **settings})) as api:
        api.add("smol", profile or models.profile(models.SMOL), **worker or {})
        yield api


def as_key(api, key):
    return Api(api.url, api.model, key)


def with_database(url, scenario):
    """Return what an async function makes of a `Database`."""

    async def run():
        database = Database(url, schema.is_current, schema.migrate)
        async with contextlib.aclosing(database):
            return await scenario(database)

    return asyncio.run(run())


def sql(url, statement):
    def execute(connection):
        result = connection.execute(text(statement))
        return [tuple(row) for row in result] if result.returns_rows else None

    return with_database(url, lambda database: database.write(execute))
