"""Gets a request's sequences generated, by whichever workers are there to do it."""

import asyncio
import contextlib
import operator
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from corral.errors import InvalidRequest, Overloaded, Unavailable, WorkerFailed
from corral.gateway.fleet.fleet import Pool
from corral.gateway.fleet.link import Link
from corral.gateway.generation.services import Services
from corral.protocol.wire import Output, Submit

# A batch of thousands of prompts goes out a part at a time, so that it cannot fill every queue.
_MAX_IN_FLIGHT = 128
# Past this, the client is not reading. Its sequences leave the worker, and go on when it does.
_MAX_UNREAD = 4096
_RETRY_SECONDS = 0.1
_GAPS_AT_ONCE = 128

Relay = Callable[[int, Output], bool]
"""Takes a sequence's output straight from the link, or returns False to leave it in the inbox."""


@dataclass(eq=False, slots=True)
class _Lane:
    """One sequence, across all the workers that it runs on."""

    index: int
    submit: Submit
    generated: list[int] = field(default_factory=list)
    link: Link | None = None
    submit_id: int = 0
    losses: int = 0
    is_moving: bool = False
    found_busy: set[Link] = field(default_factory=set)

    def remainder(self) -> Submit:
        if not self.generated:
            return self.submit
        return replace(self.submit, resume_ids=list(self.generated), score_from=None)


class Dispatch:
    def __init__(
        self, services: Services, pool: Pool, submits: Iterator[Submit], tenant: str
    ) -> None:
        self._services = services
        self._fleet = services.fleet
        self._settings = services.settings
        self._pool = pool
        self._tenant = tenant
        self._upcoming = enumerate(submits)
        self._lanes: dict[int, _Lane] = {}
        self._unplaced: list[_Lane] = []
        self._inbox: list[tuple[_Lane, Output]] = []
        self._arrived = asyncio.Event()
        self._relay: Relay | None = None
        self._relay_fault: Exception | None = None
        self._next_retry = 0.0
        self._deadline: float | None = None
        self._admitted = False
        """Work has begun. From then on it waits for a worker rather than being refused."""
        self._news_times: list[float] = []
        self.worker_id = ""
        """The first worker that answered."""

    async def receive(self, relay: Relay | None = None) -> list[tuple[int, Output]]:
        """All outputs since the last call, by sequence number. Empty when all are done.

        While it waits, `relay` is offered those that end no sequence, and so need no decision.
        """
        while self._top_up():
            if self._unplaced:
                self._place()
            if not self._inbox:
                self._relay = relay
                try:
                    await self._wait()
                finally:
                    self._relay = None
            if self._relay_fault:
                raise self._relay_fault
            if news := self._read():
                self._note_time()
                return news
            if self._unplaced and len(self._unplaced) == len(self._lanes):
                self._check_patience()
        return []

    def cancel(self, index: int) -> None:
        if lane := self._lanes.pop(index, None):
            self._arrived.set()
            if lane.link:
                lane.link.cancel(lane.submit_id)
            else:
                self._unplaced.remove(lane)

    def close(self) -> None:
        for index in list(self._lanes):
            self.cancel(index)
        self._report_gaps()

    def _note_time(self) -> None:
        self._deadline = None
        self._news_times.append(time.monotonic())
        if len(self._news_times) > _GAPS_AT_ONCE:
            self._report_gaps()

    def _report_gaps(self) -> None:
        times, self._news_times = self._news_times, self._news_times[-1:]
        if len(times) > 1:
            gaps = self._services.metrics.between_tokens.labels(self._pool.name)
            gaps.observe_all(map(operator.sub, times[1:], times))

    def _check_patience(self) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._settings.worker_wait
        elif time.monotonic() > self._deadline:
            raise Unavailable(
                f"No worker took over {self._pool.name} within "
                f"{self._settings.worker_wait:g} seconds (--worker-wait)."
            )

    def _top_up(self) -> bool:
        while len(self._lanes) < _MAX_IN_FLIGHT and (entry := next(self._upcoming, None)):
            lane = self._lanes[entry[0]] = _Lane(*entry)
            self._unplaced.append(lane)
        return bool(self._lanes)

    def _place(self) -> None:
        if self._fleet.closed:
            raise Unavailable("The gateway is shutting down. Send the request again.")
        ready = self._fleet.ready_links(self._pool)
        for lane in list(self._unplaced):
            size = len(lane.submit.prompt_ids) + lane.submit.max_tokens
            able = [link for link in ready if link.worker.context_length >= size]
            if candidates := [link for link in able if link not in lane.found_busy]:
                self._unplaced.remove(lane)
                if lane.is_moving:
                    lane.is_moving = False
                    self._services.metrics.resumes.inc()
                self._send(lane, self._services.router.choose(candidates, lane.submit.prompt_ids))
            elif not self._admitted and lane.index == 0:
                if able:
                    raise Overloaded(
                        f"The queue of every worker for {self._pool.name} is full (--max-waiting)."
                    )
                raise self._pool.unavailable()

    def _send(self, lane: _Lane, link: Link) -> None:
        def receiver(output: Output) -> None:
            # When the gateway is behind, outputs gather in the inbox and go out as one event.
            if self._relay and not (output.finish or self._inbox or link.is_behind):
                try:
                    if self._relay(lane.index, output):
                        lane.generated += output.token_ids
                        self._note_time()
                        return
                except Exception as error:  # It must fail this request, and not the link.
                    self._relay_fault = error
            self._inbox.append((lane, output))
            self._arrived.set()
            if len(self._inbox) > _MAX_UNREAD and not output.finish:
                link.cancel(output.id)
                self._inbox.append((lane, Output(output.id, finish="paused")))

        lane.link, lane.submit_id = link, link.submit(lane.remainder(), self._tenant, receiver)

    async def _wait(self) -> None:
        self._arrived.clear()
        if not self._unplaced:
            await self._arrived.wait()
            return
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._arrived.wait(), _RETRY_SECONDS)
        if (now := time.monotonic()) > self._next_retry:
            self._next_retry = now + _RETRY_SECONDS
            for lane in self._unplaced:
                lane.found_busy.clear()

    def _read(self) -> list[tuple[int, Output]]:
        inbox, self._inbox, news = self._inbox, [], []
        for lane, output in inbox:
            if lane.index not in self._lanes or lane.link is None:
                continue
            match output.finish:
                case None | "stop" | "length":
                    self._admitted = True
                    self.worker_id = self.worker_id or lane.link.worker.id
                    lane.generated += output.token_ids
                    news.append((lane.index, output))
                    if output.finish:
                        del self._lanes[lane.index]
                    continue
                case "busy":
                    lane.found_busy.add(lane.link)
                case "lost" | "cancelled":
                    self._note_loss(lane, lane.link)
                case "invalid" | "error" if news:
                    self._inbox.append((lane, output))  # What came before it goes out first.
                    continue
                case "invalid":
                    raise InvalidRequest(output.error)
                case "error":
                    raise WorkerFailed(output.error)
            lane.link = None
            self._unplaced.append(lane)
        return news

    def _note_loss(self, lane: _Lane, link: Link) -> None:
        self._admitted = lane.is_moving = True
        self._deadline = None  # It had a worker until now.
        # A worker that said goodbye was not killed by this request.
        lane.losses += not link.draining
        if lane.losses > self._settings.max_resumes:
            raise WorkerFailed(
                f"{lane.losses} workers were lost while generating this answer; "
                f"the limit is {self._settings.max_resumes} (--max-resumes)."
            )
