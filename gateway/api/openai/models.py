"""The list of models, in one shape that OpenAI's clients, Anthropic's and Codex CLI all read."""

from datetime import UTC, datetime
from typing import Annotated, Any, NotRequired

from fastapi import Query
from typing_extensions import TypedDict

from corral.gateway.accounts.permissions import check_operator
from corral.gateway.api.openai.codex import catalog_entry
from corral.gateway.fleet.fleet import Fleet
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
    input_modalities: list[str]
    """`text`, and `image` for a model that can see."""
    parent: str | None
    """For an adapter: its base model, as in vLLM."""
    # Anthropic's fields.
    type: str
    display_name: str
    created_at: str
    lifecycle: str
    max_input_tokens: int
    max_tokens: int


class ModelList(TypedDict):
    object: str
    data: list[ModelCard]
    has_more: bool
    first_id: str | None
    last_id: str | None
    models: NotRequired[list[dict[str, Any]]]


class DeletedModel(TypedDict):
    id: str
    object: str
    deleted: bool


@router.get("/v1/models")
async def list_models(
    context: Context,
    limit: Annotated[int | None, Query(ge=1, description="Default: all.")] = None,
    after_id: str | None = None,
    before_id: str | None = None,
    client_version: Annotated[str | None, Query(description="Adds Codex's `models`.")] = None,
) -> ModelList:
    """List the models that have a ready worker or load on demand, by name."""
    fleet = context.services.fleet
    pools = [
        pool
        for pool in context.models.all()
        if fleet.takes_requests(pool)
        and (after_id is None or pool.name > after_id)
        and (before_id is None or pool.name < before_id)
    ]
    page = pools[-limit:] if limit and before_id else pools[:limit]
    listing = ModelList(
        object="list",
        data=[_card(pool, fleet) for pool in page],
        has_more=len(page) < len(pools),
        first_id=page[0].name if page else None,
        last_id=page[-1].name if page else None,
    )
    if client_version is not None:
        chats = (pool for pool in page if pool.model.can_chat)
        listing["models"] = [catalog_entry(pool, _modalities(pool, fleet)) for pool in chats]
    return listing


@router.get("/v1/models/{model:path}")
async def get_model(model: str, context: Context) -> ModelCard:
    """Describe one model. Answer 503 if it takes no requests now."""
    pool = context.find_pool(model)
    if not context.services.fleet.takes_requests(pool):
        raise pool.unavailable()
    return _card(pool, context.services.fleet)


@router.delete("/v1/models/{model:path}")
async def forget_model(model: str, context: Context) -> DeletedModel:
    """Remove a model's name from every controller and gateway. Answer 409 if it has a worker."""
    check_operator(context.key, "Removing a model")
    await context.services.fleet.forget(context.models.check(model))
    return DeletedModel(id=model, object="model", deleted=True)


def _modalities(pool: Pool, fleet: Fleet) -> list[str]:
    return ["text", "image"] if fleet.takes_images(pool) else ["text"]


def _card(pool: Pool, fleet: Fleet) -> ModelCard:
    return ModelCard(
        id=pool.name,
        object="model",
        created=pool.created,
        owned_by="corral",
        max_model_len=pool.context_length,
        kind=pool.model.kind,
        input_modalities=_modalities(pool, fleet),
        parent=pool.base if pool.adapter else None,
        type="model",
        display_name=pool.name,
        created_at=datetime.fromtimestamp(pool.created, UTC).isoformat(),
        lifecycle="active",
        max_input_tokens=pool.context_length,
        max_tokens=pool.context_length,
    )
