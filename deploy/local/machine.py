"""Shares this machine's memory among the workers of `corral serve`."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Protocol

import psutil

from corral.deploy.local.launch import Launch
from corral.deploy.local.placement import Gpu
from corral.deploy.sections import USABLE_GPU_MEMORY
from corral.gateway.fleet.link import Link
from corral.runtime.child import Child
from corral.runtime.memory import available_bytes

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_POLLS_BEFORE_LOGGING = 20
# While another model waits for its memory, a model that is in use keeps it for one turn. That is
# some times as long as it took to load, so that most time goes to answering.
_LOADS_PER_TURN = 3
_SHORTEST_TURN_SECONDS, _LONGEST_TURN_SECONDS = 10, 300

Memory = Gpu | None
"""A GPU's memory, or with None, main memory."""


class Resident(Protocol):
    """What the machine needs to know of a worker."""

    launch: Launch
    is_optional: bool
    ready_at: float | None
    load_seconds: float

    @property
    def state(self) -> str: ...

    @property
    def idle_since(self) -> float | None: ...

    @property
    def sequences(self) -> int: ...

    def resident_bytes(self) -> int: ...

    def stop(self) -> None: ...


class Machine:
    """Admits workers while memory holds them, and has them take turns when it does not."""

    def __init__(self, tasks: asyncio.TaskGroup, links: Callable[[], Iterable[Link]]) -> None:
        self.tasks = tasks
        self.links = links
        self.max_memory: int | None = None
        self.spare: Child | None = None
        """An idle process, which gives up its memory to any worker that needs it."""
        self._residents: list[Resident] = []
        self._waiting: list[Resident] = []
        self._loading_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    def holds(self, launches: Sequence[Launch]) -> bool:
        """Return whether these workers fit beside all that are not about to make room."""
        return not self._lacking(launches, [w for w in self._residents if not _can_go(w)])

    def can_spare(self, size: int) -> bool:
        """Return whether so much main memory is left over by the workers that are admitted."""
        return self._fits(size, self._residents)

    @contextlib.asynccontextmanager
    async def room_for(self, worker: Resident) -> AsyncIterator[None]:
        """Wait until there is room for a worker, and hold it during the block."""
        asked_at = time.monotonic()
        self._waiting.append(worker)
        try:
            for attempt in itertools.count():
                if self._is_next(worker) and self._make_room(worker, asked_at):
                    break
                if attempt == _POLLS_BEFORE_LOGGING:
                    holders = ", ".join(dict.fromkeys(_name(w.launch) for w in self._residents))
                    log.info("%s waits for memory, held by %s", _name(worker.launch), holders)
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._waiting.remove(worker)
        self._residents.append(worker)
        try:
            yield
        finally:
            self._residents.remove(worker)

    @contextlib.asynccontextmanager
    async def turn_to_load(self, launch: Launch) -> AsyncIterator[None]:
        """Wait until no other worker loads onto a GPU that this one shares.

        vLLM counts every change in a GPU's free memory while it loads as its own use.
        """
        async with contextlib.AsyncExitStack() as locks:
            # Taken in one order, so that two workers never wait for each other.
            for gpu_id in sorted(gpu.id for gpu in launch.gpus if launch.gpu_share):
                await locks.enter_async_context(self._loading_locks[gpu_id])
            yield

    def _is_next(self, worker: Resident) -> bool:
        """Return whether no other worker is to be admitted before this one.

        Optional ones go in the order of their asking, or a big one might never be admitted. But a
        model's first worker does not wait behind another's further one.
        """
        if not worker.is_optional:
            return True
        optional = [each for each in self._waiting if each.is_optional]
        return worker is min(optional, key=self._is_further)

    def _is_further(self, worker: Resident) -> bool:
        """Return whether an optional worker's model has another that serves it, or is about to."""
        others = [w for w in self._residents if w is not worker and w.state != "stopping"]
        return worker.is_optional and any(_name(w.launch) == _name(worker.launch) for w in others)

    def _make_room(self, worker: Resident, asked_at: float) -> bool:
        """Return whether a worker may start now. If not, unload one in its way that has to go.

        Where no worker could ever make room, it may: sizes are estimates, and its error is exact.
        """
        launch = worker.launch
        if not self._lacking([launch], self._residents):
            return True
        staying = [each for each in self._residents if each.state != "stopping"]
        lacking = self._lacking([launch], staying)
        in_the_way = [w for w in staying if w.is_optional and lacking & {None, *w.launch.gpus}]
        if leaving := self._next_to_leave(in_the_way, worker, asked_at):
            log.info("Unloading %s to make room for %s", _name(leaving.launch), _name(launch))
            leaving.stop()
        return not in_the_way and staying == self._residents

    def _next_to_leave(
        self, in_the_way: list[Resident], worker: Resident, asked_at: float
    ) -> Resident | None:
        """Return the worker that has been idle longest, or else one whose turn is over."""
        if idle := list(filter(_can_go, in_the_way)):
            return min(idle, key=lambda each: each.idle_since or 0)
        if self._is_further(worker):
            return None
        overdue = [each for each in in_the_way if _has_had_turn(each, asked_at)]
        # The one that is least missed, and quickest to finish its answers.
        return min(overdue, key=lambda w: (not self._is_further(w), w.sequences), default=None)

    def _lacking(self, launches: Sequence[Launch], beside: list[Resident]) -> set[Memory]:
        """Return the memories that cannot hold these workers, if only `beside` stay."""
        together = [*launches, *(each.launch for each in beside)]
        lacking: set[Memory] = {
            gpu
            for launch in launches
            for gpu in launch.gpus
            if sum(each.gpu_share or USABLE_GPU_MEMORY for each in together if gpu in each.gpus)
            > USABLE_GPU_MEMORY + 1e-9
        }
        if not self._fits(sum(launch.memory_bytes for launch in launches), beside):
            lacking.add(None)
        return lacking

    def _fits(self, size: int, beside: list[Resident]) -> bool:
        """Return whether main memory holds so many more bytes, if only `beside` stay."""
        held = {id(each): each.resident_bytes() for each in self._residents}
        # One that is still loading will grow to its estimate.
        needed = size + sum(max(each.launch.memory_bytes, held[id(each)]) for each in beside)
        present = available_bytes() + sum(held.values()) + resident_bytes(self.spare)
        return needed <= min(present, self.max_memory or needed)


def resident_bytes(child: Child | None) -> int:
    """Return the main memory that a process and its descendants hold now."""
    with contextlib.suppress(psutil.Error):
        if child:
            process = psutil.Process(child.process.pid)
            family = [process, *process.children(recursive=True)]
            return sum(each.memory_info().rss for each in family)
    return 0


def _can_go(worker: Resident) -> bool:
    return worker.state == "stopping" or (worker.is_optional and worker.idle_since is not None)


def _has_had_turn(worker: Resident, wanted_at: float) -> bool:
    """Return whether a worker has served for a whole turn since its memory was wanted."""
    if worker.ready_at is None:
        return False
    turn = _LOADS_PER_TURN * worker.load_seconds
    turn = min(max(turn, _SHORTEST_TURN_SECONDS), _LONGEST_TURN_SECONDS)
    return time.monotonic() > max(worker.ready_at, wanted_at) + turn


def _name(launch: Launch) -> str:
    return next(iter(launch.settings.name), launch.model)
