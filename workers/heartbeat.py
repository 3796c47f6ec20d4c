"""Keeps a worker registered with its controllers, whichever of them are up."""

import asyncio
import contextlib
import logging
from typing import Any

from msgspec.structs import replace

from corral.protocol.controller_client import ControllerAway, ControllerClient
from corral.protocol.membership import HEARTBEAT_SECONDS, WorkerInfo
from corral.protocol.profile import Profile
from corral.runtime.waiting import wait_at_most

log = logging.getLogger(__name__)


class Heartbeat:
    """Sends a worker's registration to each controller, at intervals and on every change."""

    def __init__(self, controllers: list[str], worker: WorkerInfo, profile: Profile) -> None:
        self._worker = worker
        self._profile = profile
        self.admitted = asyncio.Event()
        """Set once a controller has taken the worker as ready."""
        self._wakers = {ControllerClient(url): asyncio.Event() for url in controllers}

    def update(self, **changes: Any) -> None:
        """Change the registration, and tell the controllers now."""
        self._worker = replace(self._worker, **changes)
        for waker in self._wakers.values():
            waker.set()

    async def run(self) -> None:
        """Send heartbeats until cancelled or refused, and then deregister."""
        async with asyncio.TaskGroup() as group:
            for controller, waker in self._wakers.items():
                group.create_task(self._beat(controller, waker))

    async def _beat(self, controller: ControllerClient, waker: asyncio.Event) -> None:
        away = False
        try:
            while True:
                waker.clear()
                try:
                    sent = self._worker
                    await controller.heartbeat(sent, self._profile)
                    if sent.state == "ready":
                        self.admitted.set()
                    if away:
                        log.info("Registered with the controller at %s", controller.url)
                    away = False
                except ControllerAway as error:
                    if not away:
                        log.warning("%s; will keep trying", error)
                    away = True
                await wait_at_most(HEARTBEAT_SECONDS, waker.wait())
        except asyncio.CancelledError:
            with contextlib.suppress(ControllerAway):  # Then the lease runs out instead.
                await controller.leave(self._worker.id)
            raise
        finally:
            await controller.aclose()
