"""The gateway's end of the link to one worker."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections.abc import Callable

from msgspec import DecodeError
from msgspec.structs import replace
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from corral.errors import first_line
from corral.gateway.fleet.routing import PrefixIndex
from corral.protocol import wire
from corral.protocol.cluster_token import cluster_headers
from corral.protocol.membership import WorkerInfo
from corral.protocol.sent_images import SentImages
from corral.protocol.wire import Cancel, Load, Output, Submit

log = logging.getLogger(__name__)

Receiver = Callable[[Output], None]

_BIG_STEP_BYTES = 2**16


class Link:
    """A WebSocket connection to one worker, which carries all this gateway's sequences for it."""

    def __init__(self, worker: WorkerInfo, on_connected: Callable[[], None]) -> None:
        self.worker = worker
        self._on_connected = on_connected
        self.load = Load()
        self.prompt_tokens = self.cached_tokens = 0
        """Totals over the sequences that this gateway has sent."""
        self.last_active = time.monotonic()
        """When the worker last reported a step, whichever gateway's it was."""
        self.prefixes = PrefixIndex()
        self.connected = False
        self.draining = False
        self.fault: str | None = None
        """Why this gateway cannot use the worker's profile."""
        self.is_behind = False
        """The step being delivered was already waiting when the last one was done."""
        self._receivers: dict[int, Receiver] = {}
        self._outbox = asyncio.Queue[Submit | Cancel]()
        self._has_failed = False
        # Ids start at a random number, so those of different gateways do not collide at a worker.
        self._submit_ids = itertools.count(secrets.randbits(62))

    @property
    def ready(self) -> bool:
        return self.connected and not self.draining

    @property
    def state(self) -> str:
        if self.connected:
            return "draining" if self.draining else "ready"
        if self.fault:
            return "unusable"
        if self.worker.state != "ready":
            return self.worker.state
        return "unreachable" if self._has_failed else "connecting"

    @property
    def queue_depth(self) -> int:
        """The number of sequences on the worker: its last report or our own count, if higher.

        The report covers all gateways, but only our own count is never late.
        """
        return max(self.load.running + self.load.waiting, len(self._receivers))

    @property
    def cache_tokens(self) -> int:
        return self.worker.cache_tokens

    def submit(self, submit: Submit, receiver: Receiver) -> int:
        """Start a sequence, and return its id. `receiver` must not block: it holds up the link."""
        submit = replace(submit, id=next(self._submit_ids))
        self.prompt_tokens += len(submit.prompt_ids)
        self._receivers[submit.id] = receiver
        self._outbox.put_nowait(submit)
        return submit.id

    def cancel(self, submit_id: int) -> None:
        """Stop a sequence. Its receiver gets no more outputs."""
        if self._receivers.pop(submit_id, None):
            self._outbox.put_nowait(Cancel(submit_id))

    async def run(self) -> None:
        """Connect, and deliver outputs until the connection ends."""
        address = f"ws{self.worker.url.removeprefix('http')}{wire.LINK_PATH}/{self.worker.id}"
        try:
            async with connect(
                address,
                additional_headers=cluster_headers(),
                proxy=None,
                compression=None,
                max_size=None,
                open_timeout=5,
                ping_interval=1,
                ping_timeout=6,
                close_timeout=0.2,
            ) as connection:
                await self._run_connection(connection)
        except (OSError, WebSocketException, DecodeError) as error:
            if not (self._has_failed or self.draining):
                worker = self.worker
                log.warning(
                    "No link to worker %s at %s: %s", worker.id, worker.url, first_line(error)
                )
            self._has_failed = True

    async def _run_connection(self, connection: ClientConnection) -> None:
        """Send commands and deliver steps. When that ends, report running sequences as lost."""
        writer = asyncio.create_task(self._write(connection))
        try:
            while True:
                message = await connection.recv(decode=False)
                self._deliver(wire.decode_step(message))
                if len(message) > _BIG_STEP_BYTES:
                    await asyncio.sleep(0)  # `recv` does not yield while messages wait.
        finally:
            writer.cancel()
            self.connected = False
            self.load = Load()
            self._outbox = asyncio.Queue()
            orphans, self._receivers = self._receivers, {}
            for submit_id, receiver in orphans.items():
                receiver(Output(submit_id, finish="lost"))

    def _deliver(self, step: wire.Step) -> None:
        self.load, self.draining = step.load, step.draining
        if not self.connected:
            self.connected, self._has_failed = True, False
            self._on_connected()
        self.last_active = time.monotonic()
        for output in step.outputs:
            self.cached_tokens += output.cached_tokens
            if receiver := self._receivers.get(output.id):
                if output.finish:
                    del self._receivers[output.id]
                receiver(output)
        if not self.is_behind:
            self.is_behind = True
            # This runs only once `recv` has to wait.
            asyncio.get_running_loop().call_soon(setattr, self, "is_behind", False)

    async def _write(self, connection: ClientConnection) -> None:
        images = SentImages()
        with contextlib.suppress(WebSocketException):  # The reader sees it too.
            while True:
                command = await self._outbox.get()
                if isinstance(command, Submit) and command.images:
                    command = images.strip(command)
                await connection.send(wire.encode(command))
