"""Places a request's sequences on workers, and resumes them elsewhere when a worker is lost."""

import asyncio
import enum
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from corral.errors import (
    InvalidRequest,
    ModelNotFound,
    ModelReplaced,
    Overloaded,
    Unavailable,
    WorkerFailed,
)
from corral.gateway.fleet.fleet import Fleet
from corral.gateway.fleet.link import Link
from corral.gateway.fleet.pool import Pool
from corral.gateway.fleet.routing import routed_ids
from corral.gateway.fleet.sequence import DispatchedSequence, Timeline
from corral.gateway.interruption import Interruption
from corral.gateway.metrics import GapTimer, Metrics
from corral.protocol.wire import Output, Submit
from corral.runtime.waiting import wait_at_most
from corral.settings import GatewaySettings

# A batch of thousands of prompts goes out a part at a time, so that it cannot fill every queue.
_MAX_IN_FLIGHT = 128
# Past this, the client is not reading. Its sequences leave the worker, and go on when it does.
_MAX_UNREAD = 4096
_RETRY_SECONDS = 0.1
# Routing and sending a prompt of this many tokens takes about a millisecond.
_LONG_PROMPT = 2**13

Feed = Callable[[int, Output], bool | Interruption]
"""Takes a sequence's number and its next output. Returns whether to end or interrupt it."""

Flush = Callable[[], bool]
"""Deals with what has been fed, if it can without waiting. Returns whether it did."""


class _State(enum.Enum):
    NEW = enum.auto()
    """No worker has begun on the request, which is refused if none takes it."""
    AWAITING_LOAD = enum.auto()
    """It is counted among the requests that wait for their model to be loaded."""
    ADMITTED = enum.auto()
    """It waits for a worker rather than being refused."""


class Dispatcher:
    """Runs one request's sequences, and gives each of their outputs to `feed` exactly once."""

    def __init__(
        self,
        pool: Pool,
        submits: Iterator[Submit],
        feed: Feed,
        *,
        fleet: Fleet,
        settings: GatewaySettings,
        metrics: Metrics,
        timeline: Timeline,
        has_fallback: bool = False,
    ) -> None:
        self._pool = pool
        self._upcoming = enumerate(submits)
        self._feed = feed
        self._fleet = fleet
        self._settings = settings
        self._timeline = timeline
        self._has_fallback = has_fallback
        self._resumes = metrics.resumes
        self._gaps = GapTimer(metrics.between_tokens.labels(pool.name))

        self._sequences: dict[int, DispatchedSequence] = {}
        self._unplaced: list[DispatchedSequence] = []
        self._next_retry = 0.0
        self._deadline: float | None = None
        self._state = _State.NEW
        self.worker_id = ""
        """The first worker that answered."""

        self._inbox: list[tuple[DispatchedSequence, Output]] = []
        self._wake = asyncio.Event()
        self._flush: Flush | None = None
        """Set only while the request's task sleeps in `deliver`."""
        self._unflushed = False
        self._fault: Exception | None = None

    @property
    def awaited_worker_id(self) -> str:
        """The worker at which the first sequence waits or runs, or "" if it has none."""
        links = (sequence.link for sequence in self._sequences.values())
        return next((link.worker.id for link in links if link), "")

    async def deliver(self, flush: Flush | None = None) -> bool:
        """Feed outputs until the caller has some to pass on. Return False if none are left.

        Waking a task costs more than decoding a token. So while this waits, an output that needs
        no decision is fed as it arrives, and if `flush` passes it on, the caller sleeps on.
        """
        while self._top_up():
            if self._unplaced:
                await self._place()
            if not self._inbox:
                await self._sleep(flush)
            if self._fault:
                raise self._fault
            self._read_inbox()
            if self._unflushed:
                self._note_delivery()
                return True
            if self._unplaced and len(self._unplaced) == len(self._sequences):
                self._check_deadline()
        return False

    def add(self, index: int, submit: Submit) -> None:
        """Run a sequence under a number that is new, or whose sequence has ended."""
        sequence = self._sequences[index] = DispatchedSequence(index, submit)
        self._unplaced.append(sequence)

    def close(self) -> None:
        """Cancel the sequences that still run."""
        for sequence in list(self._sequences.values()):
            self._end(sequence, "cancelled")
        self._end_wait_for_load()
        self._gaps.report()

    def _top_up(self) -> bool:
        """Take on further submits while there is room. Return whether any sequence is left."""
        room = max(_MAX_IN_FLIGHT - len(self._sequences), 0)
        for index, submit in itertools.islice(self._upcoming, room):
            self.add(index, submit)
        return bool(self._sequences)

    async def _place(self) -> None:
        """Send each sequence that has no worker to one. Refuse a new request that none takes."""
        if self._fleet.closed:
            raise Unavailable("The gateway is shutting down. Send the request again.")
        if self._must_wait_for_load():
            self._begin_wait_for_load()
        else:
            self._end_wait_for_load()
        for sequence in list(self._unplaced):
            submit, able = sequence.submit, sequence.able(self._ready_links())
            if candidates := [link for link in able if link not in sequence.found_busy]:
                chosen = self._fleet.router.choose(
                    candidates, routed_ids(submit), submit.cache_salt
                )
                self._send(sequence, chosen)
                if len(submit.prompt_ids) > _LONG_PROMPT:
                    await asyncio.sleep(0)
                continue
            if not (able or sequence.is_resuming or sequence.generated):
                self._refuse_if_unservable(sequence)
            if sequence.index == 0 and not self._may_wait():
                if able:
                    raise Overloaded(
                        f"The queue of every worker for {self._pool.name} is full (--max-waiting)."
                    )
                raise self._pool.unavailable()

    def _may_wait(self) -> bool:
        """Return whether to wait for a worker. Another model is quicker, if none has begun."""
        if self._state is _State.ADMITTED and self._has_fallback:
            return bool(self.worker_id)
        return self._state is not _State.NEW

    def _ready_links(self) -> list[Link]:
        return self._fleet.ready_links(self._pool)

    def _admit(self) -> None:
        if self._state is _State.NEW:
            self._state = _State.ADMITTED

    def _begin_wait_for_load(self) -> None:
        if self._state is not _State.AWAITING_LOAD:
            self._state = _State.AWAITING_LOAD
            self._deadline = None
            self._fleet.waiting.add(self._pool.name, 1)
            self._fleet.waiting.sleepers.add(self._wake)

    def _end_wait_for_load(self) -> None:
        if self._state is _State.AWAITING_LOAD:
            self._state = _State.ADMITTED
            self._deadline = None
            self._fleet.waiting.add(self._pool.name, -1)
            self._fleet.waiting.sleepers.discard(self._wake)

    def _must_wait_for_load(self) -> bool:
        """Return whether a worker must be started first. Raise if waiting would be in vain."""
        name, fleet = self._pool.name, self._fleet
        if self._ready_links():
            return False
        if name not in fleet.names:
            raise ModelNotFound(f"The model {name} has been removed.", param="model")
        if fleet.has_successor(self._pool):
            if self.worker_id:
                return False  # An answer that has begun never changes its revision.
            self.close()
            raise ModelReplaced(f"{name} was replaced by another revision.")
        if error := fleet.known[name].error:
            raise Unavailable(f"{name} failed to load: {error}")
        return self._state is _State.AWAITING_LOAD or fleet.loads_on_demand(name)

    def _refuse_if_unservable(self, sequence: DispatchedSequence) -> None:
        """Refuse a sequence that no worker of the pool could serve, however long it waited."""
        name, links = self._pool.name, self._fleet.all_links(self._pool)
        if not (ready := self._ready_links()):
            return
        if all(map(sequence.lacking, links)):
            raise InvalidRequest(f"No worker of {name} can {sequence.lacking(ready[0])}.")
        capable = [link for link in ready if not sequence.lacking(link)]
        if capable and all(link in sequence.found_unable for link in capable):
            raise Unavailable(sequence.found_unable[capable[0]])
        if capable and not self.worker_id:
            # A model that was loaded for this request may offer less context than it declared.
            context = max(link.worker.context_length for link in capable)
            submit = sequence.submit
            needed = min(max(submit.sampling.min_tokens, 1), submit.max_tokens)
            replace(self._pool, context_length=context).check_room(len(submit.prompt_ids), needed)

    def _send(self, sequence: DispatchedSequence, link: Link) -> None:
        self._unplaced.remove(sequence)
        if sequence.is_resuming:
            sequence.is_resuming = False
            self._resumes.inc()
        receiver = functools.partial(self._receive, sequence, link)
        sequence.link = link
        submit = sequence.remainder(link, trace_context=self._timeline.note_sent(sequence, link))
        sequence.submit_id = link.submit(submit, receiver)

    async def _sleep(self, flush: Flush | None) -> None:
        """Wait for an output or, if a sequence has no worker, until it is time to try again."""
        self._wake.clear()
        self._flush = flush
        try:
            if not self._unplaced:
                await self._wake.wait()
                return
            await wait_at_most(_RETRY_SECONDS, self._wake.wait())
        finally:
            self._flush = None
        if (now := time.monotonic()) > self._next_retry:
            self._next_retry = now + _RETRY_SECONDS
            for sequence in self._unplaced:
                sequence.found_busy.clear()

    def _receive(self, sequence: DispatchedSequence, link: Link, output: Output) -> None:
        """Take an output from a link's reader, which must neither wait nor fail."""
        # When the gateway is behind, outputs gather in the inbox and go out as one event.
        if self._flush and not (output.finish or self._inbox or link.is_behind):
            try:
                if self._accept(sequence, link, output) and self._flush():
                    self._note_delivery()
                    return
            except Exception as error:
                self._fault = error
            self._flush = None
        else:
            self._inbox.append((sequence, output))
            if len(self._inbox) > _MAX_UNREAD and not output.finish:
                link.cancel(output.id)
                self._inbox.append((sequence, Output(output.id, finish="paused")))
        self._wake.set()

    def _read_inbox(self) -> None:
        inbox, self._inbox = self._inbox, []
        for sequence, output in inbox:
            if (link := sequence.link) is None:
                continue
            match output.finish:
                case None | "stop" | "length":
                    self._accept(sequence, link, output)
                case "invalid" | "error" | "lost" | "cancelled" if self._unflushed:
                    self._inbox.append((sequence, output))  # What came before it goes out first.
                case "invalid":
                    raise InvalidRequest(output.error)
                case "error":
                    self._timeline.note_worker(link)
                    raise WorkerFailed(output.error)
                case "busy":
                    sequence.found_busy.add(link)
                    self._unplace(sequence, "busy")
                case "unable":
                    sequence.found_unable[link] = output.error
                    self._unplace(sequence, "unable")
                case "lost" | "cancelled":
                    self._unplace(sequence, "lost")
                    self._note_loss(sequence, link)
                case "paused":
                    self._unplace(sequence, "paused")

    def _accept(self, sequence: DispatchedSequence, link: Link, output: Output) -> bool:
        """Keep an output's ids for a resume, and feed it. Return whether the worker goes on."""
        if sequence.sent_at:
            self._timeline.note_begun(sequence, link, output)
            self._admit()
            self.worker_id = self.worker_id or link.worker.id
        sequence.generated += output.token_ids
        self._unflushed = True
        verdict = self._feed(sequence.index, output)
        if isinstance(verdict, Interruption):
            self._interrupt(sequence, link, verdict)
            return False
        if verdict or output.finish:
            self._end(sequence, output.finish or "stop")
            return False
        return True

    def _interrupt(
        self, sequence: DispatchedSequence, link: Link, interruption: Interruption
    ) -> None:
        """Feed the interruption's ids as if generated, and resume the sequence after them."""
        del sequence.generated[-interruption.unread :]
        room = sequence.submit.max_tokens - len(sequence.generated)
        ids = interruption.token_ids[:room]
        output = Output(sequence.submit_id, ids, finish="length" if len(ids) == room else None)
        if self._accept(sequence, link, output):
            link.cancel(sequence.submit_id)
            self._unplace(sequence, "interrupted")

    def _end(self, sequence: DispatchedSequence, finish: str) -> None:
        self._timeline.note_left(sequence, finish)
        del self._sequences[sequence.index]
        if sequence.link:
            sequence.link.cancel(sequence.submit_id)
            sequence.link = None

    def _unplace(self, sequence: DispatchedSequence, finish: str) -> None:
        self._timeline.note_left(sequence, finish)
        sequence.link = None
        self._unplaced.append(sequence)

    def _note_delivery(self) -> None:
        self._gaps.tick()
        self._deadline = None
        self._unflushed = False

    def _note_loss(self, sequence: DispatchedSequence, link: Link) -> None:
        self._timeline.note_worker(link)
        self._admit()
        sequence.is_resuming = True
        self._deadline = None  # It had a worker until now.
        # A worker that said goodbye was not killed by this request.
        sequence.lost_workers += not link.draining
        if sequence.lost_workers > self._settings.max_resumes:
            raise WorkerFailed(
                f"{sequence.lost_workers} workers were lost while generating this answer; "
                f"the limit is {self._settings.max_resumes} (--max-resumes)."
            )

    def _check_deadline(self) -> None:
        """Give up once no sequence has had a worker for --worker-wait or --load-wait seconds."""
        name, settings = self._pool.name, self._settings
        # A model that was unloaded between a request's sequences comes back with its next turn.
        has_lost_worker = any(each.lost_workers for each in self._sequences.values())
        is_resuming = self.worker_id and has_lost_worker
        waits_for_load = self._state is _State.AWAITING_LOAD and not is_resuming
        if self._deadline is None:
            wait = settings.load_wait if waits_for_load else settings.worker_wait
            self._deadline = time.monotonic() + wait
        elif time.monotonic() > self._deadline:
            raise Unavailable(
                f"{name} was not loaded within {settings.load_wait:g} seconds (--load-wait)."
                if waits_for_load
                else f"No worker took over {name} within {settings.worker_wait:g} seconds "
                "(--worker-wait)."
            )
