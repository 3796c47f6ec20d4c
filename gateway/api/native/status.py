"""The routes for operators: health, readiness, status and metrics."""

from typing import Literal

from starlette.responses import PlainTextResponse, Response
from typing_extensions import TypedDict

from corral.errors import Unavailable
from corral.gateway.accounts.permissions import AllowedModels, check_operator
from corral.gateway.api.fields.listings import Listing, listing_of
from corral.gateway.fleet.fleet import Fleet
from corral.gateway.fleet.link import Link
from corral.gateway.fleet.load import Point
from corral.gateway.fleet.pool import Pool
from corral.gateway.http.routing import Context, new_router
from corral.policy.routes import mixing_fault

router = new_router("Fleet")

ModelState = Literal["ready", "loading", "failed", "unloaded", "unavailable"]


class Health(TypedDict):
    status: str


class RouteStatus(TypedDict):
    to: dict[str, float]
    fallback: list[str]


class ModelStatus(TypedDict):
    id: str
    revision: str
    system_fingerprint: str
    """As its replies have it: the revision, and for an adapter a part of its digest too."""
    context_length: int
    kind: str
    chat: bool
    stop_ids: list[int]
    state: ModelState
    """Without a worker, a model is `unloaded` if it loads on demand, and else `unavailable`."""
    workers: int
    on_demand: bool
    """Whether a request starts a worker if there is none."""
    base: str | None
    """For an adapter: the model whose workers serve it."""
    adapter_digest: str | None
    """For an adapter: the digest of its settings and weights."""
    external: bool
    """Whether a prompt may leave for a provider."""
    route: RouteStatus | None
    error: str | None
    """Why the gateway cannot use the model, or why it last failed to load."""


class WorkerStatus(TypedDict):
    id: str
    model: str
    names: list[str]
    engine: str
    state: str
    generation: int
    running: int
    waiting: int
    preemptions: int
    prompt_tokens: int
    cached_tokens: int
    error: str | None


class Status(TypedDict):
    models: list[ModelStatus]
    workers: list[WorkerStatus]
    file_errors: list[str]
    """Why the cluster file is not, or not wholly, in force. Only operators are told the cause."""


class StatusHistory(TypedDict):
    points: list[Point]


@router.get("/health")
async def health() -> Health:
    """Answer 200 as long as the gateway's process runs."""
    return Health(status="ok")


@router.get("/ready")
async def ready(context: Context) -> Health:
    """Answer 200 if any model has a ready worker or a provider or loads on demand, else 503."""
    fleet = context.services.fleet
    if not (fleet.policy.hosted or any(map(fleet.takes_requests, fleet.pools()))):
        raise Unavailable("No model has a ready worker.")
    return Health(status="ready")


@router.get("/status")
async def status(context: Context) -> Status:
    """List the models that the key may use, and their workers."""
    fleet = context.services.fleet
    models = [_model(fleet, name) for name in sorted(fleet.names) if context.models.allows(name)]
    others = sorted(filter(context.models.allows, fleet.all_names - set(fleet.names)))
    listings = filter(None, (listing_of(context.models, name) for name in others))
    # Commands and the UI take the first model by default, which should be no provider's.
    for listing in sorted(listings, key=lambda each: each.is_external):
        models.append(_without_own_workers(context.models, listing))
    workers = []
    for link in fleet.links.values():
        if names := list(filter(context.models.allows, link.worker.names)):
            workers.append(_worker(link, names))
    file_errors = fleet.file_errors
    if file_errors and not context.caller.is_operator:
        file_errors = ["The cluster file has an error. An operator's key shows it."]
    return Status(models=models, workers=workers, file_errors=file_errors)


@router.get("/status/history")
async def history(context: Context) -> StatusHistory:
    """Return the load and latency of the key's models over the last half hour, oldest first."""
    points = context.services.history.points()
    return StatusHistory(points=[each for each in points if context.models.allows(each["model"])])


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(context: Context) -> Response:
    """Return the metrics in Prometheus' text format."""
    if not context.caller.is_monitor:
        check_operator(context.caller, "Without a --monitor key, /metrics")
    return Response(context.services.metrics.exposition(), media_type="text/plain; version=0.0.4")


def _worker(link: Link, names: list[str]) -> WorkerStatus:
    return WorkerStatus(
        id=link.worker.id,
        model=names[0],
        names=names,
        engine=link.worker.engine,
        state=link.state,
        generation=link.worker.generation,
        running=link.load.running,
        waiting=link.load.waiting,
        preemptions=link.load.preemptions,
        prompt_tokens=link.prompt_tokens,
        cached_tokens=link.cached_tokens,
        error=link.fault,
    )


def _model(fleet: Fleet, name: str) -> ModelStatus:
    known = fleet.known[name]
    try:
        pool = fleet.pool(name)
    except Unavailable as error:
        return ModelStatus(
            id=name,
            revision=known.revision,
            system_fingerprint=known.revision,
            context_length=known.context_length,
            kind="unknown",
            chat=False,
            stop_ids=[],
            state="failed" if fleet.fault(name) else "loading",
            workers=0,
            on_demand=False,
            base=known.base or None,
            adapter_digest=None,
            external=False,
            route=None,
            error=str(error),
        )
    return ModelStatus(
        id=name,
        revision=pool.model.revision,
        system_fingerprint=pool.fingerprint,
        context_length=pool.context_length,
        kind=pool.model.kind,
        chat=pool.model.can_chat,
        stop_ids=sorted(pool.model.stop_ids),
        state=_state(fleet, pool),
        workers=len(fleet.ready_links(pool)),
        on_demand=known.on_demand,
        base=known.base or None,
        adapter_digest=pool.adapter.digest if pool.adapter else None,
        external=False,
        route=None,
        error=f"{name} failed to load: {known.error}" if known.error else None,
    )


def _without_own_workers(allowed: AllowedModels, listing: Listing) -> ModelStatus:
    """Return the status of a route, or of a provider's model."""
    fleet, behind = allowed.fleet, allowed.behind(listing.name)
    pools = [model for model in behind if isinstance(model, Pool)]
    workers = {link for pool in pools for link in fleet.ready_links(pool)}
    on_demand = any(fleet.loads_on_demand(pool.name) for pool in pools)
    state: ModelState = "unloaded" if on_demand else "unavailable"
    route = fleet.policy.routes.get(listing.name)
    return ModelStatus(
        id=listing.name,
        revision=listing.fingerprint,
        system_fingerprint=listing.fingerprint,
        context_length=listing.context_length,
        kind=listing.kind,
        chat=listing.can_chat,
        stop_ids=[],
        state="ready" if workers or listing.is_external else state,
        workers=len(workers),
        on_demand=on_demand,
        base=None,
        adapter_digest=None,
        external=listing.is_external,
        route=RouteStatus(to=route.to, fallback=route.fallback) if route else None,
        error=mixing_fault(listing.name, (model.traits for model in behind)),
    )


def _state(fleet: Fleet, pool: Pool) -> ModelState:
    states, known = {link.state for link in fleet.all_links(pool)}, fleet.known[pool.name]
    if "ready" in states:
        return "ready"
    if states & {"loading", "connecting"} or fleet.waiting.count(pool.name):
        return "loading"
    if known.error:
        return "failed"
    return "unloaded" if known.on_demand else "unavailable"
