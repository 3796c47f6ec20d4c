"""Runs a worker: it registers, loads its model, serves, drains and deregisters."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable

from corral.protocol.membership import WorkerInfo
from corral.protocol.profile import Profile
from corral.protocol.wire import Adapter
from corral.runtime.server import Listener, Stop, serving
from corral.runtime.waiting import wait_at_most
from corral.settings import WorkerSettings
from corral.workers.engines.base import DownloadingEngine, Engine, ExternalEngine
from corral.workers.heartbeat import Heartbeat
from corral.workers.link import LinkServer
from corral.workers.watchdog import watch

log = logging.getLogger(__name__)

_GATEWAY_WAIT_SECONDS = 5


async def run_worker(
    engine: Engine,
    profile: Profile,
    settings: WorkerSettings,
    *,
    controllers: list[str],
    listener: Listener,
    url: str,
    stop: Stop,
    adapters: tuple[Adapter, ...] = (),
    on_loaded: Callable[[], None] = lambda: None,
) -> None:
    """Serve until `stop` is set. Raise if the worker is refused or its engine dies."""
    worker = WorkerInfo(
        id=f"w-{secrets.token_hex(4)}",
        url=url,
        names=tuple(dict.fromkeys(settings.name)),
        engine=engine.name,
        state="loading",
        revision=profile.revision,
        sources=profile.sources,
        generation=settings.generation,
        context_length=engine.context_length,
        adapters=adapters,
    )
    heartbeat = Heartbeat(controllers, worker, profile)
    links = LinkServer(worker.id, engine, settings)
    closing = (
        contextlib.aclosing(engine)
        if isinstance(engine, ExternalEngine)
        else contextlib.nullcontext()
    )

    def register_as_ready() -> None:
        heartbeat.update(
            state="ready",
            context_length=engine.context_length,
            cache_tokens=engine.cache_tokens,
            features=engine.features,
            quantization=engine.quantization if isinstance(engine, ExternalEngine) else "",
        )

    def should_progress() -> bool:
        is_downloading = isinstance(engine, DownloadingEngine) and engine.is_downloading
        return links.has_work() and not is_downloading

    async def follow_server(external: ExternalEngine) -> None:
        """Leave the pool for as long as the engine's server is away."""
        while True:
            await external.wait_until_lost()
            links.suspend()
            if stop.is_set():
                return
            heartbeat.update(state="loading")
            await external.rejoin()
            if stop.is_set():
                return
            links.resume()
            register_as_ready()

    async with closing, asyncio.TaskGroup() as group:
        beating = group.create_task(heartbeat.run())
        stopping = group.create_task(stop.wait())
        loading = group.create_task(engine.start())
        await asyncio.wait([loading, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not stop.is_set():
            loading.result()
            on_loaded()
            async with serving(links.app, listener, grace=1):
                tasks = [group.create_task(links.forward_outputs())]
                if isinstance(engine, ExternalEngine):
                    tasks.append(group.create_task(follow_server(engine)))
                elif engine.name != "synthetic":  # It only sleeps, which would look like a hang.
                    tasks.append(group.create_task(watch(lambda: links.delivered, should_progress)))
                register_as_ready()
                tasks.append(group.create_task(_announce(worker, heartbeat, links)))
                await stopping
                heartbeat.update(state="draining")
                await links.drain(stop.grace(settings.drain_seconds))
                for task in tasks:
                    task.cancel()
        loading.cancel()
        beating.cancel()
    await asyncio.to_thread(links.spans.close)


async def _announce(worker: WorkerInfo, heartbeat: Heartbeat, links: LinkServer) -> None:
    """Log that the worker serves, once a controller has admitted it and a gateway can use it."""
    await heartbeat.admitted.wait()
    await wait_at_most(_GATEWAY_WAIT_SECONDS, links.linked.wait())
    alone = "" if links.linked.is_set() else " (no gateway has connected yet)"
    log.info("Worker %s serves %s%s", worker.id, ", ".join(worker.names), alone)
