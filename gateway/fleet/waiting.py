"""Tells the controllers which models requests wait for, so that workers are started."""

import asyncio
import contextlib
import secrets
from collections import Counter

from corral.errors import CorralError
from corral.protocol.controller_client import ControllerClient
from corral.protocol.membership import HEARTBEAT_SECONDS, Report
from corral.runtime.waiting import wait_at_most


class WaitingRequests:
    """Counts the requests that wait for each name to be loaded."""

    def __init__(self) -> None:
        self._id = f"g-{secrets.token_hex(4)}"
        self._counts = Counter[str]()
        self._wakers: list[asyncio.Event] = []
        self.sleepers: set[asyncio.Event] = set()
        """An event for each waiting request, by which it learns of a new worker at once."""

    def wake_all(self) -> None:
        for sleeper in self.sleepers:
            sleeper.set()

    def count(self, name: str) -> int:
        return self._counts[name]

    def add(self, name: str, change: int) -> None:
        """Change a name's count. Its first and its last waiting request are reported at once."""
        was_awaited = name in self._counts
        self._counts += Counter({name: change})
        if was_awaited != (name in self._counts):
            for waker in self._wakers:
                waker.set()

    async def report_to(self, controller: ControllerClient) -> None:
        """Report the counts for as long as there are any, and once more after that."""
        waker = asyncio.Event()
        self._wakers.append(waker)
        while True:
            await (wait_at_most(HEARTBEAT_SECONDS, waker.wait()) if self._counts else waker.wait())
            waker.clear()
            with contextlib.suppress(CorralError):  # Following the controller logs that it is away.
                await controller.report(Report(self._id, waiting=dict(self._counts)))
