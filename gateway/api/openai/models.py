"""OpenAI's list of models."""

from typing_extensions import TypedDict

from corral.gateway.fleet.pool import Pool
from corral.gateway.http.routing import Context, new_router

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


class DeletedModel(TypedDict):
    id: str
    object: str
    deleted: bool


@router.get("/v1/models")
async def list_models(context: Context) -> ModelList:
    """List the models that have a ready worker."""
    fleet = context.services.fleet
    return ModelList(
        object="list",
        data=[_card(pool) for pool in context.models.all() if fleet.ready_links(pool)],
    )


@router.get("/v1/models/{model:path}")
async def get_model(model: str, context: Context) -> ModelCard:
    """Describe one model. Answer 503 if it has no ready worker."""
    pool = context.models.find(model)
    if not context.services.fleet.ready_links(pool):
        raise pool.unavailable()
    return _card(pool)


@router.delete("/v1/models/{model:path}")
async def forget_model(model: str, context: Context) -> DeletedModel:
    """Remove a model's name from every controller and gateway. Answer 409 if it has a worker."""
    context.models.check_all_allowed("Forgetting a model")
    await context.services.fleet.forget(context.models.check(model))
    return DeletedModel(id=model, object="model", deleted=True)


def _card(pool: Pool) -> ModelCard:
    return ModelCard(
        id=pool.name,
        object="model",
        created=pool.created,
        owned_by="corral",
        max_model_len=pool.context_length,
        kind=pool.model.kind,
    )
