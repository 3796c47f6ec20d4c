"""Decides which sequences a worker takes on, which it gives its engine, and which it pauses."""

import math
import time
from collections import Counter

from corral.protocol.features import missing_feature
from corral.protocol.wire import Output, Submit
from corral.settings import WorkerSettings
from corral.workers.engines.base import Engine
from corral.workers.fair_queue import FairQueue

# A step cannot be interrupted, so steps stay short while another live request is likely.
_QUIET_SECONDS = 10
# Bounds the prefill that a live request can find in its way.
_MAX_STARTING_TOKENS = 2048
_LIVE_FOR_EACH = 4


class Admission:
    """Gives an engine live sequences at once, and those of jobs when it has room."""

    def __init__(self, engine: Engine, settings: WorkerSettings) -> None:
        self.is_draining = False
        self._engine = engine
        self._live = LiveSequences(settings.max_waiting)
        self._jobs = JobSequences(settings.min_batch_sequences, settings.max_waiting)
        self._pausing: int | None = None

    def refusal(self, submit: Submit) -> Output | None:
        """Return the output that refuses a submit as busy or invalid, or None to accept it."""
        if self.is_draining or not self._has_room_for(submit):
            return Output(submit.id, finish="busy")
        problem = _problem(submit, self._engine)
        return Output(submit.id, finish="invalid", error=problem) if problem else None

    def add(self, submit: Submit) -> None:
        if submit.is_batch:
            self._jobs.hold(submit)
        else:
            self._live.add(submit.id, submit.tenant)
            self._engine.submit(submit)
        self._rebalance_jobs()

    def drop_if_held(self, submit_id: int) -> bool:
        """Remove a job's sequence that the engine has not been given. Return whether it was one."""
        return self._jobs.drop(submit_id)

    def note_output(self, output: Output) -> None:
        """Follow an output, and correct its waiting time and, if it was paused, its finish."""
        if output.id in self._live:
            self._live.note_output(output.id)
        else:
            held_seconds = self._jobs.note_output(output.id)
            if output.queue_seconds is not None:
                output.queue_seconds += held_seconds
        if not output.finish:
            return
        if output.id in self._live:
            self._live.remove(output.id)
        was_pausing = self._jobs.end(output.id)
        if output.id == self._pausing:
            self._pausing = None
            was_pausing = True
        if was_pausing and output.finish == "cancelled":
            output.finish = "paused"

    def make_room(self) -> None:
        """If the engine is full and a tenant waits under its share, pause another's sequence."""
        self._rebalance_jobs()
        may_pause = self._pausing is None and not (self.is_draining or self._jobs.running)
        if may_pause and self._engine.is_full:
            self._pausing = self._live.to_pause()
            if self._pausing is not None:
                self._engine.cancel(self._pausing)

    def _rebalance_jobs(self) -> None:
        to_start, to_pause = self._jobs.rebalance(
            len(self._live), self._engine, live_is_starting=self._live.are_all_starting
        )
        for submit_id in to_pause:
            self._engine.cancel(submit_id)
        for submit in to_start:
            self._engine.submit(submit)

    def _has_room_for(self, submit: Submit) -> bool:
        if submit.is_batch:
            return self._jobs.has_room_for(submit.tenant)
        running = max(self._engine.load.running - self._jobs.running, 0)
        is_resumed = bool(submit.resume_ids)
        return self._live.has_room_for(submit.tenant, running=running, is_resumed=is_resumed)


class LiveSequences:
    """Each tenant's sequences of live requests. One counts as running from its first output."""

    def __init__(self, max_waiting: int) -> None:
        self._max_waiting = max_waiting
        self._tenants: dict[int, str] = {}
        self._running: dict[int, str] = {}
        """In the order in which they started."""
        self._counts, self._running_counts = Counter[str](), Counter[str]()

    def __len__(self) -> int:
        return len(self._tenants)

    def __contains__(self, submit_id: int) -> bool:
        return submit_id in self._tenants

    @property
    def are_all_starting(self) -> bool:
        """Whether there are sequences, and none has had an output yet."""
        return bool(self._tenants) and not self._running

    def add(self, submit_id: int, tenant: str) -> None:
        self._tenants[submit_id] = tenant
        self._counts[tenant] += 1

    def note_output(self, submit_id: int) -> None:
        if submit_id not in self._running:
            tenant = self._running[submit_id] = self._tenants[submit_id]
            self._running_counts[tenant] += 1

    def remove(self, submit_id: int) -> None:
        tenant = Counter([self._tenants.pop(submit_id)])
        self._counts -= tenant
        if self._running.pop(submit_id, None) is not None:
            self._running_counts -= tenant

    def has_room_for(self, tenant: str, *, running: int, is_resumed: bool) -> bool:
        """Return whether the queue takes another sequence. One that has begun is preferred."""
        waiting = len(self._tenants) - running
        if is_resumed:
            return waiting < 2 * self._max_waiting
        return _has_room(waiting, self._max_waiting, self._counts, tenant)

    def to_pause(self) -> int | None:
        """Return a running sequence whose slot a waiting tenant with far fewer should have.

        It is the youngest of the tenant with the most, which has the least to compute again.
        """
        running = self._running_counts
        waiting = self._counts - running
        if not (running and waiting):
            return None
        ((heaviest, most),) = running.most_common(1)
        if most - min(running[tenant] for tenant in waiting) < 2:
            return None
        return next(key for key in reversed(self._running) if self._running[key] == heaviest)


class JobSequences:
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
        return _has_room(len(self._held), self._max_waiting, self._held.counts(), tenant)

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
        now = time.monotonic()
        allowed = math.inf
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


def _has_room(waiting: int, limit: int, counts: Counter[str], tenant: str) -> bool:
    """A full queue still takes a tenant up to its share, or one could lock the others out."""
    share = limit / len(counts.keys() | {tenant})
    return waiting < limit or (waiting < 2 * limit and counts[tenant] < share)


def _problem(submit: Submit, engine: Engine) -> str | None:
    """Return why an engine could never run a submit, if there is a reason."""
    if missing := missing_feature(submit, engine.features):
        return f"This worker cannot {missing}."
    size, context = len(submit.prompt_ids) + submit.max_tokens, engine.context_length
    if size > context:
        return f"The prompt and max_tokens come to {size} tokens; the limit is {context}."
    ids = [*submit.prompt_ids, *submit.resume_ids, *submit.score_next, *submit.sampling.logit_bias]
    highest = max(ids, default=0)
    if highest >= engine.vocab_size:
        return f"Token id {highest} is beyond the model's last, {engine.vocab_size - 1}."
    return None
