"""Lets jobs' sequences use only what live requests leave of a worker."""

import math
import time
from collections import Counter

from corral.protocol.wire import Submit
from corral.workers.engines.base import Engine
from corral.workers.queue import FairQueue

# A step cannot be interrupted, so steps stay short while another live request is likely.
_QUIET_SECONDS = 10
# Bounds the prefill that a live request can find in its way.
_MAX_STARTING_TOKENS = 2048
_LIVE_FOR_EACH = 4


class SpareCapacity:
    """Holds back the sequences of jobs, and says which to start and which to pause.

    A worker without live requests runs as many as its engine takes. With them, it runs one for
    every four live ones, and at least `floor`.
    """

    def __init__(self, floor: int, max_waiting: int) -> None:
        self._floor = floor
        self._max_waiting = max_waiting
        self._held = FairQueue[Submit]()
        self._held_since: dict[int, float] = {}
        self._running: dict[int, str] = {}
        """Their tenants, in the order in which they started."""
        self._starting: dict[int, tuple[float, int]] = {}
        """Those with no output yet, with how long each was held and its tokens."""
        self._pausing: set[int] = set()
        self._live_until = 0.0

    @property
    def running(self) -> int:
        """The sequences that the engine has."""
        return len(self._running) + len(self._pausing)

    def has_room_for(self, tenant: str) -> bool:
        """Return whether it holds another sequence. A full queue takes a tenant up to its share."""
        held, counts = len(self._held), self._held.counts()
        share = self._max_waiting / (len(counts) + (tenant not in counts))
        return held < self._max_waiting or (held < 2 * self._max_waiting and counts[tenant] < share)

    def hold(self, submit: Submit) -> None:
        self._held.add(submit.id, submit.tenant, submit)
        self._held_since[submit.id] = time.monotonic()

    def drop(self, submit_id: int) -> bool:
        """Remove a sequence that is still held. Return whether it was."""
        self._held_since.pop(submit_id, None)
        return self._held.remove(submit_id)

    def note_output(self, submit_id: int) -> float:
        """Return how long the sequence was held if this is its first output, and otherwise 0."""
        return self._starting.pop(submit_id, (0.0, 0))[0]

    def end(self, submit_id: int) -> bool:
        """Forget a sequence. Return whether it was being paused."""
        self._running.pop(submit_id, None)
        was_pausing = submit_id in self._pausing
        self._pausing.discard(submit_id)
        return was_pausing

    def rebalance(
        self, live: int, engine: Engine, *, live_is_starting: bool = False
    ) -> tuple[list[Submit], list[int]]:
        """Return the sequences to start now, and the ids of those to pause.

        None starts while a live request is starting, whose first step its prompt would lengthen.
        """
        now, allowed = time.monotonic(), math.inf
        if live:
            self._live_until = now + _QUIET_SECONDS
        if not (self._held or self._running):
            return [], []
        is_full = engine.is_full
        if now < self._live_until:
            live_waits = live and is_full and engine.load.waiting > len(self._starting)
            allowed = 0 if live_waits else max(self._floor, live // _LIVE_FOR_EACH)
        to_start: list[Submit] = []
        to_pause = []
        while len(self._running) > allowed:
            to_pause.append(self._running.popitem()[0])
        self._pausing.update(to_pause)
        if live_is_starting:
            return to_start, to_pause
        # An engine may say that it is full until its next step.
        while (
            self._held
            and len(self._running) < allowed
            and not (is_full and (live or self._running))
        ):
            if sum(tokens for _, tokens in self._starting.values()) >= _MAX_STARTING_TOKENS:
                break
            submit = self._held.pop(Counter(self._running.values()))
            to_start.append(submit)
            self._running[submit.id] = submit.tenant
            waited = now - self._held_since.pop(submit.id)
            self._starting[submit.id] = waited, len(submit.prompt_ids) + len(submit.resume_ids)
        return to_start, to_pause
