"""Keeps the worker processes of `corral serve` running."""

import asyncio
import logging
import time
from collections.abc import Callable

from corral.errors import SetupError
from corral.runtime.child import Child

log = logging.getLogger(__name__)

_EXIT_ERROR_PRINTED = 2
"""The exit code of a command that has printed why it failed."""


class ChildFailed(Exception):
    """A worker failed to start, and has already printed why."""


async def supervise(model: str, arguments: list[str], has_served: Callable[[], bool]) -> None:
    """Run a worker until cancelled, and restart it when it exits.

    Raise instead if it exits before `has_served`: one that never came up is not worth restarting.
    """
    pause = 0.5
    while True:
        started, child = time.monotonic(), await Child.start(["worker", *arguments])
        try:
            code = await child.process.wait()
        finally:
            await child.stop(grace=3)
        if not has_served():
            if code == _EXIT_ERROR_PRINTED:
                raise ChildFailed
            raise SetupError(f"While loading, the worker for {model} {child.exit_description}.")
        pause = 0.5 if time.monotonic() - started > 60 else min(pause * 2, 30)
        log.warning(
            "The worker for %s %s; restarting it in %g s", model, child.exit_description, pause
        )
        await asyncio.sleep(pause)
