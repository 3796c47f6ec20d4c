"""The controller's HTTP routes. `corral.protocol.controller_client` is their client."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec import DecodeError, json

from corral import __version__
from corral.controller import registry
from corral.controller.backends import MemoryBackend, RedisBackend
from corral.controller.store import Store
from corral.errors import CorralError, InvalidRequest, NameInUse, Unavailable
from corral.protocol.membership import (
    API_PREFIX,
    LEASE_SECONDS,
    WATCH_SECONDS,
    Report,
    Snapshot,
    WorkerInfo,
)
from corral.protocol.profile import Profile
from corral.runtime.door import cluster_guard
from corral.runtime.server import Listener, serving
from corral.settings import ControllerSettings

log = logging.getLogger(__name__)

# How often a watch polls for changes that do not wake it: an expired lease, or the server closing.
_RECHECK_SECONDS = 0.25
_SWEEP_SECONDS = 60


def create_app(store: Store) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(cluster_guard)
    app.state.closing = False
    api = APIRouter(prefix=API_PREFIX)

    @app.exception_handler(CorralError)
    @app.exception_handler(DecodeError)
    async def refuse(request: Request, error: Exception) -> Response:
        return PlainTextResponse(str(error), getattr(error, "status", 400))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @api.put("/workers/{worker_id}")
    async def heartbeat(worker_id: str, request: Request) -> Response:
        worker = json.decode(await request.body(), type=WorkerInfo)
        if worker.id != worker_id:
            raise InvalidRequest(f"The body is about {worker.id}, not {worker_id}.")
        if not await store.has_profile(worker.revision):
            return PlainTextResponse("Publish the profile first.", 424)
        if worker != await store.worker(worker_id):
            await _register(store, worker)
        await store.lease(worker, LEASE_SECONDS)
        return Response(status_code=204)

    @api.delete("/workers/{worker_id}", status_code=204)
    async def leave(worker_id: str) -> None:
        await store.remove_worker(worker_id)

    @api.put("/reports/{report_id}")
    async def put_report(report_id: str, request: Request) -> Response:
        report = json.decode(await request.body(), type=Report)
        if report.id != report_id:
            raise InvalidRequest(f"The body is about {report.id}, not {report_id}.")
        for revision in {model.revision for model in report.declared}:
            if not await store.has_profile(revision):
                return PlainTextResponse("Publish the profiles first.", 424)
        await store.lease(report, LEASE_SECONDS)
        return Response(status_code=204)

    @api.delete("/models/{name:path}", status_code=204)
    async def forget(name: str) -> None:
        # Also for a name that is unknown here: gateways may know it from before a restart.
        reports = await store.leased(Report)
        if any(name == each.name for report in reports for each in report.declared):
            raise NameInUse(f"{name} is in the cluster file. Remove it there.", param="model")
        for worker in await store.leased(WorkerInfo):
            if name in worker.all_names and worker.state != "draining":
                raise NameInUse.by(name, worker.id)
        await store.forget(name)

    @api.put("/profiles/{revision}", status_code=204)
    async def publish_profile(revision: str, request: Request) -> None:
        body = await request.body()
        if json.decode(body, type=Profile).revision != revision:
            raise InvalidRequest(f"The body is not the profile of revision {revision}.")
        # Keep the first one published: library versions may serialize one tokenizer differently,
        # and all gateways must use the same.
        if not await store.has_profile(revision):
            await store.put_profile(revision, body)

    @api.get("/profiles/{revision}")
    async def profile(revision: str) -> Response:
        if (body := await store.profile(revision)) is None:
            return PlainTextResponse(f"No profile has the revision {revision}.", 404)
        return Response(body, media_type="application/json")

    @api.get("/snapshot")
    async def snapshot(after: str = "") -> Response:
        deadline = time.monotonic() + WATCH_SECONDS
        while True:
            current = await _snapshot(store)
            if current.version != after or time.monotonic() > deadline or app.state.closing:
                return Response(json.encode(current), media_type="application/json")
            await store.wait_for_change(_RECHECK_SECONDS)

    @app.api_route("/v1/{path:path}", methods=["GET", "PUT", "DELETE"])
    async def refuse_older_release() -> Response:
        return PlainTextResponse(f"It is Corral {__version__}. Upgrade this process too.", 403)

    app.include_router(api)
    return app


async def _snapshot(store: Store) -> Snapshot:
    workers, reports = await store.leased(WorkerInfo), await store.leased(Report)
    return registry.take_snapshot(await store.models(), workers, await store.forgotten(), reports)


async def remove_unused_profiles(store: Store, interval: float = _SWEEP_SECONDS) -> None:
    """Keep removing the profiles that no name or worker has used in two sweeps in a row.

    One sweep is not enough, because a worker publishes its profile before it registers.
    """
    unused: set[str] = set()
    while True:
        await asyncio.sleep(interval)
        with contextlib.suppress(Unavailable):
            before, unused = unused, await store.revisions() - (await _snapshot(store)).revisions
            for revision in before & unused:
                await store.remove_profile(revision)


async def _register(store: Store, worker: WorkerInfo) -> None:
    """Admit a new or changed worker, and point the names that it wins at its revision."""
    members = await store.leased(WorkerInfo)
    # A worker restarted on its old address replaces its old entry without waiting for the lease.
    others = [member for member in members if member.url != worker.url]
    if all(member.id != worker.id for member in members):
        registry.check_admission(worker, others)
    for member in members:
        if member.url == worker.url and member.id != worker.id:
            await store.remove_worker(member.id)
    for model in registry.names_to_claim(worker, others, await store.models(), int(time.time())):
        await store.put_model(model)
    log.debug("Worker %s for %s is %s", worker.id, ", ".join(worker.names), worker.state)


@contextlib.asynccontextmanager
async def running_controller(
    listener: Listener, settings: ControllerSettings
) -> AsyncIterator[None]:
    """Serve a controller during the block."""
    store = Store(RedisBackend(settings.redis) if settings.redis else MemoryBackend())
    app = create_app(store)
    async with contextlib.aclosing(store), serving(app, listener):
        sweeping = asyncio.create_task(remove_unused_profiles(store))
        try:
            yield
        finally:
            sweeping.cancel()
            app.state.closing = True
