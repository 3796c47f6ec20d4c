"""One worker process of `corral serve`, from waiting for room to its exit."""

import asyncio
import contextlib
import time
from typing import Literal

from corral.deploy.local.launch import Launch
from corral.deploy.local.machine import Machine, resident_bytes
from corral.deploy.local.standby import Standby
from corral.errors import SetupError
from corral.gateway.fleet.link import Link
from corral.runtime.child import Child
from corral.settings import as_flags, flat_values

REMOTE_WAIT_SECONDS = 30
"""How long a request, or a change to the fleet, waits for a remote server that is down."""

_POLL_SECONDS = 0.05
# The requests that a worker was loaded for, or a client's next one, come within this time.
_IDLE_AFTER_SECONDS = 1


class LoadFailed(SetupError):
    """A worker ended before it was ready."""

    def __init__(self, message: str, *, is_printed: bool) -> None:
        super().__init__(message)
        self.is_printed = is_printed
        """Whether the worker has printed this message itself."""

    @classmethod
    def silent_server(cls) -> "LoadFailed":
        message = f"Its remote server did not answer within {REMOTE_WAIT_SECONDS} seconds."
        return cls(message, is_printed=False)


class WorkerProcess:
    """Starts a worker as soon as the machine has room for it. It is not restarted."""

    def __init__(
        self,
        launch: Launch,
        flags: list[str],
        machine: Machine,
        standby: Standby,
        *,
        is_optional: bool,
    ) -> None:
        self.launch = launch
        self.is_optional = is_optional
        """Whether it is above its model's fewest replicas, and so may make room for another."""
        self.state: Literal["loading", "ready", "stopping", "ended"] = "loading"
        self.link: Link | None = None
        self.ready_at: float | None = None
        self.load_seconds = 0.0
        self.failure: LoadFailed | None = None
        self.crash: str | None = None
        """How it ended, if that was after it was ready and nobody had stopped it."""
        self._flags = flags
        self._machine = machine
        self._standby = standby
        self._child: Child | None = None
        self._task = machine.tasks.create_task(self._run())

    @property
    def waits_for_room(self) -> bool:
        return self.state == "loading" and not self._child

    @property
    def sequences(self) -> int:
        return self.link.queue_depth if self.link else 0

    @property
    def idle_since(self) -> float | None:
        """When it last worked for any gateway, or None if it is in use."""
        if not self.link or self.link.queue_depth:
            return None
        is_idle = time.monotonic() > self.link.last_active + _IDLE_AFTER_SECONDS
        return self.link.last_active if is_idle else None

    def resident_bytes(self) -> int:
        """Return the main memory that it and its engine's processes hold now."""
        return resident_bytes(self._child)

    def stop(self) -> None:
        """Let it finish its running answers and exit. One that is not ready yet ends at once."""
        if self.state == "ready" and self._child:
            self.state = "stopping"
            self._child.terminate()
        elif self.state == "loading":
            self.state = "stopping"
            self._task.cancel()

    async def _run(self) -> None:
        flags = [*self._flags, *as_flags(self._values()), "--", self.launch.model]
        try:
            async with self._machine.room_for(self), contextlib.AsyncExitStack() as turn:
                await turn.enter_async_context(self._machine.turn_to_load(self.launch))
                child = self._child = await self._standby.start_worker(self, ["worker", *flags])
                try:
                    # One that fails to load keeps its turn until its engine has been killed too.
                    await self._become_ready(child)
                    await turn.aclose()
                    await child.process.wait()
                finally:
                    await child.stop(grace=3)
            if self.state == "ready":
                self.crash = child.exit_description
        except LoadFailed as failure:
            self.failure = failure
        finally:
            self.state = "ended"

    def _values(self) -> dict[str, object]:
        threads = {"threads": self.launch.threads} if self.launch.threads else {}
        return threads | flat_values(self.launch.settings)

    async def _become_ready(self, child: Child) -> None:
        started = time.monotonic()
        while child.process.returncode is None:
            is_late = time.monotonic() > started + REMOTE_WAIT_SECONDS
            if is_late and self.launch.is_remote and self.is_optional:
                raise LoadFailed.silent_server()
            url = child.told("url")
            for link in self._machine.links():
                if link.worker.url == url and link.ready:
                    self.state, self.link, self.ready_at = "ready", link, time.monotonic()
                    self.load_seconds = self.ready_at - started
                    return
                if link.worker.url == url and link.fault:
                    raise LoadFailed(f"Its profile cannot be used: {link.fault}", is_printed=False)
            await asyncio.sleep(_POLL_SECONDS)
        if error := child.told("error"):
            raise LoadFailed(error, is_printed=True)
        raise LoadFailed(
            f"While loading, the worker for {self.launch.model} {child.exit_description}.",
            is_printed=False,
        )
