"""Keeps one process that has done a worker's imports, so that a model on demand wakes sooner."""

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass

from corral.deploy.local.launch import Imports, Launch
from corral.deploy.local.machine import Machine, Resident, resident_bytes
from corral.runtime.child import Child

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
# Measuring the workers' memory walks all of the machine's processes.
_MEASURE_SECONDS = 5
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1, 300
_STEADY_SECONDS = 60
_FIRST_ANSWER_SECONDS = 10
_ESTIMATED_BYTES = 500 * 10**6


@dataclass
class _Process:
    child: Child
    imports: Imports
    started_at: float
    is_ready: bool = False


class Standby:
    """Starts workers, from the idle process if that suits them.

    That process has only memory which no worker needs, and is the first to give it up.
    """

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._wanted: Imports | None = None
        self._process: _Process | None = None
        self._woken: Resident | None = None
        """The worker that the last process became."""
        self._bytes = _ESTIMATED_BYTES
        self._pause = 0
        self._start_at = self._measure_at = 0.0
        self._lock = asyncio.Lock()

    def prepare_for(self, launches: Iterable[Launch]) -> None:
        """From now on, keep a process for these workers, if any of them could use one."""
        self._wanted = Imports.covering(each.imports for each in launches if each.imports)
        self._measure_at = 0

    async def start_worker(self, worker: Resident, arguments: list[str]) -> Child:
        """Return the process of a worker that the machine has admitted."""
        launch = worker.launch
        async with self._lock:
            self._measure_at = 0
            await self._check_alive()
            process = self._process
            if process and worker.is_optional and process.imports.suit(launch.imports):
                await self._hand_over(process.child, worker, arguments)
                return process.child
            if process and not self._has_room():
                await self._stop()
        return await Child.start(arguments, launch.env)

    async def run(self) -> None:
        """Start, replace and stop the idle process, until cancelled."""
        try:
            while True:
                async with self._lock:
                    await self._adjust()
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            await self._stop()

    async def _adjust(self) -> None:
        await self._check_alive()
        self._note_ready()
        if self._process and self._process.imports != self._wanted:
            await self._stop()
        now = time.monotonic()
        if not self._wanted or now < max(self._start_at, self._measure_at) or self._is_waking():
            return
        self._measure_at = now + _MEASURE_SECONDS
        if not self._has_room():
            await self._stop()
        elif not self._process:
            await self._start(self._wanted)

    async def _start(self, imports: Imports) -> None:
        trust = ["--trust-remote-code"] if imports.trust_remote_code else []
        try:
            child = await Child.start(["standby", *trust, *sorted(imports.parts)])
        except OSError as error:
            self._put_off(f"could not be started ({error})")
            return
        self._process = _Process(child, imports, time.monotonic())
        self._machine.spare = child

    async def _hand_over(self, child: Child, worker: Resident, arguments: list[str]) -> None:
        self._process = self._machine.spare = None
        self._woken = worker
        self._pause = 0
        try:
            await child.send_command(arguments, worker.launch.env)
        except asyncio.CancelledError:
            await child.stop(grace=0)
            raise

    async def _stop(self) -> None:
        process = self._process
        self._process = self._machine.spare = None
        if process:
            await process.child.stop(grace=0)

    async def _check_alive(self) -> None:
        process = self._process
        if process and process.child.process.returncode is not None:
            if time.monotonic() > process.started_at + _STEADY_SECONDS:
                self._pause = 0
            self._put_off(process.child.exit_description)
            await self._stop()

    def _put_off(self, what: str) -> None:
        self._pause = min(self._pause * 2 or _SHORTEST_PAUSE, _LONGEST_PAUSE)
        self._start_at, self._measure_at = time.monotonic() + self._pause, 0
        log.warning("The standby process %s; starting another in %g s", what, self._pause)

    def _note_ready(self) -> None:
        process = self._process
        if process and not process.is_ready and process.child.told("standby"):
            process.is_ready = True
            megabytes = resident_bytes(process.child) / 1e6
            log.info("A process of %.0f MB stands by for the next model on demand", megabytes)

    def _has_room(self) -> bool:
        # The most that one has held, so that none is started only to outgrow its room.
        self._bytes = max(self._bytes, resident_bytes(self._machine.spare))
        return self._machine.can_spare(self._bytes)

    def _is_waking(self) -> bool:
        """Return whether new imports would take a core from the last worker's first answers."""
        worker = self._woken
        if not worker:
            return False
        if worker.ready_at is None:
            return worker.state == "loading"
        is_new = time.monotonic() < worker.ready_at + _FIRST_ANSWER_SECONDS
        return is_new and worker.state == "ready" and worker.idle_since is None
