"""What is served, and how it is doing."""

from starlette.responses import PlainTextResponse, Response
from typing_extensions import TypedDict

from corral.errors import Forbidden, Unavailable
from corral.gateway.fleet.fleet import Pool
from corral.gateway.http.routing import Current, new_router

router = new_router("Fleet")


class ModelCard(TypedDict):
    id: str
    object: str
    created: int
    owned_by: str
    max_model_len: int
    kind: str


class ModelList(TypedDict):
    object: str
    data: list[ModelCard]


class Health(TypedDict):
    status: str


class ModelStatus(TypedDict):
    id: str
    revision: str
    context_length: int
    kind: str
    chat: bool
    stop_ids: list[int]
    workers: int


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


class Status(TypedDict):
    models: list[ModelStatus]
    workers: list[WorkerStatus]


@router.get("/v1/models")
async def list_models(exchange: Current) -> ModelList:
    """The models that have a ready worker."""
    fleet = exchange.fleet
    return ModelList(
        object="list", data=[_card(pool) for pool in exchange.pools() if fleet.ready_links(pool)]
    )


@router.get("/v1/models/{model:path}")
async def get_model(model: str, exchange: Current) -> ModelCard:
    pool = exchange.pool(model)
    if not exchange.fleet.ready_links(pool):
        raise pool.unavailable()
    return _card(pool)


@router.get("/health")
async def health(exchange: Current) -> Health:
    """The process lives."""
    return Health(status="ok")


@router.get("/ready")
async def ready(exchange: Current) -> Health:
    """A model can answer."""
    if not any(link.ready for link in exchange.fleet.links.values()):
        raise Unavailable("No model has a ready worker.")
    return Health(status="ready")


@router.get("/status")
async def status(exchange: Current) -> Status:
    fleet = exchange.fleet
    models = [
        ModelStatus(
            id=pool.name,
            revision=pool.model.revision,
            context_length=pool.context_length,
            kind=pool.model.kind,
            chat=pool.model.has_template,
            stop_ids=sorted(pool.model.stop_ids),
            workers=len(fleet.ready_links(pool)),
        )
        for pool in exchange.pools()
    ]
    workers = [
        WorkerStatus(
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
        )
        for link in fleet.links.values()
        if (names := list(filter(exchange.may_use, link.worker.names)))
    ]
    return Status(models=models, workers=workers)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(exchange: Current) -> Response:
    """In Prometheus' text format."""
    if exchange.key and exchange.key.models is not None:
        raise Forbidden("/metrics covers every model, so it needs a key that may use them all.")
    return Response(exchange.services.metrics.exposition(), media_type="text/plain; version=0.0.4")


def _card(pool: Pool) -> ModelCard:
    return ModelCard(
        id=pool.name,
        object="model",
        created=pool.created,
        owned_by="corral",
        max_model_len=pool.context_length,
        kind=pool.model.kind,
    )
