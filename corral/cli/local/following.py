"""Applies a cluster file again whenever it is saved."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from watchfiles import awatch

from corral.errors import SetupError
from corral.runtime.files import Stamp, stamp_of

log = logging.getLogger(__name__)

# An editor may write a file in several steps.
_QUIET_SECONDS = 0.3


async def follow(path: Path, applied: Stamp, apply: Callable[[], Awaitable[None]]) -> None:
    """Call `apply` after each save since the stamp `applied`, and log how that went.

    A save cancels the one before it, which may be stuck on the very mistake that it corrects.
    """

    async def attempt(earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            earlier.cancel()
            await asyncio.wait([earlier])
        await asyncio.sleep(_QUIET_SECONDS)
        log.info("Applying %s", path)
        try:
            await apply()
        except SetupError as error:
            log.error("%s The fleet stays as it was.", error)
        except Exception:  # Whatever is wrong with a file must not end the fleet that serves.
            log.exception("Applying %s failed. The fleet stays as it was.", path)
        else:
            log.info("Applied %s", path)

    # Editors replace a file, and Kubernetes a link to it, so only its folders can be watched.
    # The timeouts cover a link that has moved, and a file system that sends no events.
    changes = awatch(
        *{path.absolute().parent, path.resolve().parent},
        watch_filter=lambda _, changed: Path(changed).name in (path.name, path.resolve().name),
        recursive=False,
        rust_timeout=1000,
        yield_on_timeout=True,
    )
    latest: asyncio.Task[None] | None = None
    async with contextlib.aclosing(changes), asyncio.TaskGroup() as group:
        async for _ in changes:
            if (saved := stamp_of(path)) != applied:
                applied, latest = saved, group.create_task(attempt(latest))
