"""The worker's end of its links: takes commands from gateways and hands each its outputs."""

import asyncio
import contextlib
from collections import defaultdict

from msgspec.structs import asdict
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from corral.protocol import wire
from corral.protocol.sent_images import SentImages
from corral.protocol.wire import Cancel, Output, Step, Submit
from corral.runtime.door import cluster_guard
from corral.settings import WorkerSettings
from corral.workers.admission import Admission
from corral.workers.engines.base import Engine
from corral.workers.spans import SequenceSpans

Outbox = asyncio.Queue[list[Output]]


class LinkServer:
    """Serves a WebSocket to each gateway, and connects them all to one engine."""

    def __init__(self, worker_id: str, engine: Engine, settings: WorkerSettings) -> None:
        self._engine = engine
        self._admission = Admission(engine, settings)
        self.spans = SequenceSpans(worker_id, engine.name)
        self._outboxes: set[Outbox] = set()
        self._owners: dict[int, Outbox] = {}
        """The link of each sequence."""
        self.delivered = 0
        self.linked = asyncio.Event()
        """Set once a gateway has been sent its first step."""
        self._suspended = asyncio.Event()
        # With the id in the path, no gateway mistakes a later worker on this port for this one.
        route = WebSocketRoute(f"{wire.LINK_PATH}/{worker_id}", self._serve)
        self.app = Starlette(
            routes=[route, Route("/health", self._health)], middleware=[Middleware(cluster_guard)]
        )

    def has_work(self) -> bool:
        return bool(self._owners)

    async def forward_outputs(self) -> None:
        """Send each output to the gateway that asked for it, for as long as the engine lives."""
        reported = self._engine.load
        async for outputs in self._engine.steps():
            by_outbox: defaultdict[Outbox, list[Output]] = defaultdict(list)
            for output in outputs:
                by_outbox[self._owners[output.id]].append(output)
                self._admission.note_output(output)
                if self.spans.open:
                    self.spans.note_output(output)
                if output.finish:
                    del self._owners[output.id]
            self._admission.make_room()
            self.delivered += len(outputs)
            for outbox in self._outboxes:
                if outbox in by_outbox or self._engine.load != reported:
                    outbox.put_nowait(by_outbox[outbox])
            reported = self._engine.load

    async def drain(self, seconds: float) -> None:
        """Take no new work, and wait for what is running. Gateways move what is left after that."""
        self._admission.is_draining = True
        for submit_id in list(self._owners):
            self._drop_if_held(submit_id, "busy")
        for outbox in self._outboxes:
            outbox.put_nowait([])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.has_work() or not all(outbox.empty() for outbox in self._outboxes):
                    await asyncio.sleep(0.05)

    def suspend(self) -> None:
        """Close every link and refuse new ones, so that gateways move their sequences at once."""
        self._suspended.set()

    def resume(self) -> None:
        """Accept links again."""
        self._suspended.clear()

    async def _health(self, request: Request) -> JSONResponse:
        return JSONResponse(asdict(self._engine.load) | {"outputs": self.delivered})

    async def _serve(self, socket: WebSocket) -> None:
        if self._suspended.is_set():
            await socket.close()
            return
        await socket.accept()
        outbox = Outbox()
        outbox.put_nowait([])
        self._outboxes.add(outbox)
        writer = asyncio.create_task(self._write(socket, outbox))
        reader = asyncio.create_task(self._read(socket, outbox))
        suspended = asyncio.create_task(self._suspended.wait())
        try:
            await asyncio.wait([reader, suspended], return_when=asyncio.FIRST_COMPLETED)
            if reader.done():
                reader.result()
        finally:
            for task in (writer, reader, suspended):
                task.cancel()
            self._outboxes.remove(outbox)
            for submit_id in [key for key, owner in self._owners.items() if owner is outbox]:
                self._cancel(submit_id)

    async def _read(self, socket: WebSocket, outbox: Outbox) -> None:
        images = SentImages()
        async for message in socket.iter_bytes():
            command = wire.decode_command(message)
            if isinstance(command, Submit) and command.images:
                command = images.restore(command)
            self._handle_command(command, outbox)

    async def _write(self, socket: WebSocket, outbox: Outbox) -> None:
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # The reader sees it too.
            while True:
                outputs = await outbox.get()
                await socket.send_bytes(
                    wire.encode(Step(outputs, self._engine.load, self._admission.is_draining))
                )
                self.linked.set()

    def _handle_command(self, command: Submit | Cancel, outbox: Outbox) -> None:
        if isinstance(command, Cancel):
            if command.id in self._owners:
                self._cancel(command.id)
        elif refusal := self._admission.refusal(command):
            outbox.put_nowait([refusal])
        else:
            self._owners[command.id] = outbox
            self.spans.begin(command)
            self._admission.add(command)

    def _cancel(self, submit_id: int) -> None:
        if not self._drop_if_held(submit_id, "cancelled"):
            self._engine.cancel(submit_id)

    def _drop_if_held(self, submit_id: int, finish: wire.Finish) -> bool:
        """End a job's sequence that the engine has not been given. Return whether it was one."""
        was_held = self._admission.drop_if_held(submit_id)
        if was_held:
            output = Output(submit_id, finish=finish)
            self.spans.note_output(output)
            self._owners.pop(submit_id).put_nowait([output])
        return was_held
