"""Opens a gateway's database, and saves to it and sweeps it at intervals."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from corral.errors import SetupError, StoreUnavailable
from corral.gateway.generation.services import Services
from corral.gateway.storage.sweeping import sweep
from corral.runtime.waiting import wait_at_most

log = logging.getLogger(__name__)

_START_SECONDS = 5
_SAVE_SECONDS = 1
_SWEEP_SECONDS = 10


async def open_database(services: Services) -> None:
    """Migrate, and restore the quotas' counts. A database that is away does not stop a start."""
    log.info("Usage, files and jobs are kept in %s", services.database.label)
    with contextlib.suppress(StoreUnavailable, TimeoutError):
        async with asyncio.timeout(_START_SECONDS):
            await services.database.open()
            await services.accounts.save()


async def keep_up(services: Services, save_responses: Callable[[], Awaitable[None]]) -> None:
    """Save what is held in memory and remove what has expired, until cancelled."""

    async def save() -> None:
        await services.accounts.save()
        await save_responses()

    async def save_and_leave() -> None:
        await save()
        await services.accounts.leave()

    async def check_and_sweep() -> None:
        await services.database.open()  # A newer gateway may have migrated it meanwhile.
        await sweep(services.database.for_job())
        if services.database.is_wipe_due:
            await services.database.wipe_log()

    try:
        await asyncio.gather(
            services.accounts.save_as_spent(),
            _repeat(save, _SAVE_SECONDS),
            _repeat(services.accounts.settle_receipts, _SAVE_SECONDS),
            _repeat(check_and_sweep, _SWEEP_SECONDS),
        )
    finally:
        await services.accounts.aclose()
        with contextlib.suppress(StoreUnavailable):
            await wait_at_most(_START_SECONDS, save_and_leave())


async def _repeat(work: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await work()
        except StoreUnavailable:
            pass  # The database has logged it.
        except SetupError as error:
            log.error("%s", error)
        except Exception:  # Ordinary requests need none of this, so the gateway goes on.
            log.exception("Keeping up the database failed")
