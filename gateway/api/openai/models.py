"""The list of models, in one shape that OpenAI's clients, Anthropic's and Codex CLI all read."""

from datetime import UTC, datetime
from typing import Annotated, Any, NotRequired

from fastapi import Query
from typing_extensions import TypedDict

from corral.gateway.accounts.permissions import check_operator
from corral.gateway.api.fields.listings import Listing, listing_of
from corral.gateway.http.routing import Context, new_router

router = new_router("Fleet")

# Codex has no instructions of its own for a model that a catalog lists, so the catalog brings them.
_INSTRUCTIONS = """\
You are a coding agent that works in the user's terminal, in their project's folder.

- Keep working until the task is done. Look at the code before you change it, and never guess what \
a file holds or a command prints.
- Run commands with exec_command. Search with rg.
- Edit files with apply_patch. Give paths relative to the folder, and a few unchanged lines around \
each change.
- Follow the project's style, and any AGENTS.md in the folders that you work in or above them. The \
user's own words come first.
- Change only what the task needs. Do not undo the user's changes, and do not commit or run a \
destructive command unless they ask for it.
- Run the project's tests for what you changed, if you can.
- End with a short account of what you did, and of anything that failed or that you did not check.\
"""
_EFFORTS = {
    "low": "Thinks briefly",
    "medium": "Thinks for a while",
    "high": "Thinks for as long as it needs",
}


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
    external: bool
    """Whether a prompt may leave for a provider."""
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
    """List the models and routes that take requests now, by name."""
    allowed = context.models
    names = sorted(filter(allowed.allows, allowed.fleet.all_names))
    names = [name for name in names if after_id is None or name > after_id]
    names = [name for name in names if before_id is None or name < before_id]
    listings = (listing_of(allowed, name) for name in names)
    listed = [each for each in listings if each and each.takes_requests]
    page = listed[-limit:] if limit and before_id else listed[:limit]
    reply = ModelList(
        object="list",
        data=[_card(each) for each in page],
        has_more=len(page) < len(listed),
        first_id=page[0].name if page else None,
        last_id=page[-1].name if page else None,
    )
    if client_version is not None:
        reply["models"] = [catalog_entry(each) for each in page if each.can_chat]
    return reply


@router.get("/v1/models/{model:path}")
async def get_model(model: str, context: Context) -> ModelCard:
    """Describe one model. Answer 503 if it takes no requests now."""
    listing = listing_of(context.models, context.check_name(model))
    if not (listing and listing.takes_requests):
        pool = await context.find_pool(model)
        raise pool.unavailable()
    return _card(listing)


@router.delete("/v1/models/{model:path}")
async def forget_model(model: str, context: Context) -> DeletedModel:
    """Remove a model's name from every controller and gateway. Answer 409 if it has a worker."""
    check_operator(context.caller, "Removing a model")
    await context.services.fleet.forget(context.models.check(model))
    return DeletedModel(id=model, object="model", deleted=True)


def _modalities(model: Listing) -> list[str]:
    if model.kind == "transcription":
        return ["audio"]
    return ["text", "image"] if model.can_see else ["text"]


def _card(model: Listing) -> ModelCard:
    return ModelCard(
        id=model.name,
        object="model",
        created=model.created,
        owned_by="corral",
        max_model_len=model.context_length,
        kind=model.kind,
        input_modalities=_modalities(model),
        parent=model.parent,
        external=model.is_external,
        type="model",
        display_name=model.name,
        created_at=datetime.fromtimestamp(model.created, UTC).isoformat(),
        lifecycle="active",
        max_input_tokens=model.context_length,
        max_tokens=model.context_length,
    )


def catalog_entry(model: Listing) -> dict[str, Any]:
    """Return what Codex needs to know of a chat model."""
    context, efforts = model.context_length, _EFFORTS if model.can_think else {}
    return {
        "slug": model.name,
        "display_name": model.name,
        "context_window": context,
        "max_context_window": context,
        # Codex's own limit of nine tenths leaves a small context no room for a patch.
        "auto_compact_token_limit": max(context * 2 // 3, context - 32_768),
        "input_modalities": _modalities(model),
        "supported_reasoning_levels": [
            {"effort": effort, "description": about} for effort, about in efforts.items()
        ],
        "base_instructions": _INSTRUCTIONS,
        "apply_patch_tool_type": "freeform",
        "shell_type": "unified_exec",
        # How much of a command's output Codex keeps: what it keeps for a model unknown to it.
        "truncation_policy": {"mode": "bytes", "limit": 10_000},
        "visibility": "list",
        "priority": 0,
        "supported_in_api": True,
        "support_verbosity": False,
        "experimental_supported_tools": [],
    }
