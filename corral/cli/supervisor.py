"""Keeps the worker processes of `corral serve` running."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from urllib.parse import urlsplit

from corral.cli.launch import Launch
from corral.errors import SetupError
from corral.protocol.membership import WorkerInfo
from corral.runtime.child import Child
from corral.settings import as_flags, flat_values

log = logging.getLogger(__name__)

_EXIT_ERROR_PRINTED = 2
"""The exit code of a command that has printed why it failed."""


class ChildFailed(Exception):
    """A worker failed to start, and has already printed why."""


class Supervisor:
    """Starts and restarts workers. Those that share a GPU load one after the other.

    vLLM counts every change in a GPU's free memory while it loads as its own use.
    """

    def __init__(
        self,
        flags: list[str],
        ready_workers: Callable[[], list[WorkerInfo]],
        has_served: Callable[[], bool],
    ) -> None:
        self._flags = flags
        self._ready_workers = ready_workers
        self._has_served = has_served
        self._loading_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def supervise(self, launch: Launch) -> None:
        """Run a worker until cancelled, and restart it when it exits.

        Raise instead if it exits before `has_served`: one that never came up is not worth
        restarting.
        """
        model, pause = launch.model, 0.5
        while True:
            async with self._running(launch) as (child, started):
                code = await child.process.wait()
            if not self._has_served():
                if code == _EXIT_ERROR_PRINTED:
                    raise ChildFailed
                raise SetupError(f"While loading, the worker for {model} {child.exit_description}.")
            pause = 0.5 if time.monotonic() - started > 60 else min(pause * 2, 30)
            log.warning(
                "The worker for %s %s; restarting it in %g s", model, child.exit_description, pause
            )
            await asyncio.sleep(pause)

    @contextlib.asynccontextmanager
    async def _running(self, launch: Launch) -> AsyncIterator[tuple[Child, float]]:
        """Start a worker in its turn, yield it with the time of its start, and stop it."""
        flags = [*self._flags, *as_flags(flat_values(launch.settings))]
        async with contextlib.AsyncExitStack() as locks:
            # Taken in one order, so that two workers never wait for each other.
            for gpu_id in sorted(gpu.id for gpu in launch.shared_gpus):
                await locks.enter_async_context(self._loading_locks[gpu_id])
            started = time.monotonic()
            child = await Child.start(["worker", *flags, "--", launch.model], launch.env)
            try:
                # One that fails to load keeps the locks until its engine has been killed too.
                if launch.shared_gpus and await self._becomes_ready(child):
                    await locks.aclose()
                yield child, started
            finally:
                await child.stop(grace=3)

    async def _becomes_ready(self, child: Child) -> bool:
        """Wait until a worker is ready or has exited, and return whether it is ready."""
        checked: list[WorkerInfo] = []
        while child.process.returncode is None:
            if (ready := self._ready_workers()) != checked:
                # Replicas register under one name, so only the port tells which one this is.
                ports = await asyncio.to_thread(_listening_ports, child.process.pid)
                if any(urlsplit(worker.url).port in ports for worker in ready):
                    return True
                checked = ready
            await asyncio.sleep(0.05)
        return False


def _listening_ports(pid: int) -> set[int]:
    import psutil  # Imported here, because only workers that share a GPU need it.

    try:
        sockets = psutil.Process(pid).net_connections("tcp")
    except (psutil.NoSuchProcess, psutil.AccessDenied):  # A process that is exiting gives either.
        return set()
    return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
