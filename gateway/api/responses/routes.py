"""OpenAI's Responses API."""

import functools
from typing import Annotated, Any, Literal

from fastapi import Query
from starlette.responses import Response
from typing_extensions import TypedDict

from corral.errors import InvalidRequest, quote
from corral.gateway.api.fields.openings import opening_of
from corral.gateway.api.fields.output import list_body
from corral.gateway.api.responses.background import BackgroundResponses
from corral.gateway.api.responses.input import ResponsesInput
from corral.gateway.api.responses.output import ResponseWriter, new_response
from corral.gateway.api.responses.request import ResponsesRequest
from corral.gateway.api.responses.store import (
    ResponseStore,
    StoredResponse,
    is_background,
    item_id,
    new_response_id,
)
from corral.gateway.generation.answering import prepare_generation
from corral.gateway.generation.inputs import chat_tokens
from corral.gateway.http.bodies import invalid_field
from corral.gateway.http.replies import json_reply
from corral.gateway.http.routing import Context, from_app_state, new_router
from corral.gateway.http.sse import generation_reply
from corral.gateway.prompt.encoding import count
from corral.gateway.storage.owned import ListPage

router = new_router("OpenAI")


Store = Annotated[ResponseStore, from_app_state("responses")]
Background = Annotated[BackgroundResponses, from_app_state("background")]


class InputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


class Deleted(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


@router.post("/v1/responses")
async def create_response(
    body: ResponsesRequest, context: Context, store: Store, background: Background
) -> Response:
    """Generate a response, whole or as a stream of events.

    Unless `store` is false, it is stored if there is room, so that `previous_response_id` can
    continue from it. With `background`, it runs whether or not a client is attached.
    """
    if not body.background:
        return await respond(body, context, store)
    response = await background.create(body, context)
    return background.stream(context, response["id"], -1) if body.stream else json_reply(response)


async def respond(body: ResponsesRequest, context: Context, store: ResponseStore) -> Response:
    """Generate a response for the request that waits for it."""
    context.check_name(body.model)
    if body.store and not store.room:
        raise invalid_field("store", "is true, but this gateway stores no responses.")
    items = await body.items(context, store)

    async def keep(response: dict[str, Any]) -> bool:
        history = await context.threads.run_unless_small(
            lambda: [item.model_dump(exclude_unset=True) for item in items.values()]
        )
        return await store.put(context.owner, StoredResponse(1, response, history))

    # A batch's responses would push all others out of the key's room.
    is_stored = not context.is_job if body.store is None else body.store
    generation = await prepare_generation(context, functools.partial(body.to_request, items))
    head = new_response(new_response_id(), body.echo(generation), is_stored=is_stored)
    writer = ResponseWriter(generation, body, head, keep if is_stored else None)
    return await generation_reply(generation, writer, stream=body.stream)


@router.post("/v1/responses/input_tokens", tags=["Counting"])
async def input_tokens(body: ResponsesInput, context: Context, store: Store) -> InputTokens:
    """Count the tokens of the prompt that `/v1/responses` would build from this input."""
    context.check_name(body.model)
    items = await body.items(context, store)
    pool = await context.find_pool(body.model, lambda: opening_of(items.values()))
    conversation = await body.conversation(context, pool, items)
    tokens = await chat_tokens(context, pool, conversation, count)
    return InputTokens(object="response.input_tokens", input_tokens=tokens)


@router.get("/v1/responses/{response_id}")
async def get_response(
    response_id: str,
    context: Context,
    store: Store,
    background: Background,
    stream: bool = False,
    starting_after: Annotated[int | None, Query(ge=-1, lt=2**53)] = None,
) -> Response:
    """Return a stored response, or stream a background one. Only the key that made it can."""
    response = await store.get_response(context.owner, response_id)
    if not stream:
        if starting_after is not None:
            context.ignore(["starting_after"])
        return json_reply(response)
    if not is_background(response_id):
        raise invalid_field(
            "stream", "is true, but a response is only sent whole unless it ran in the background."
        )
    return background.stream(context, response_id, -1 if starting_after is None else starting_after)


@router.get("/v1/responses/{response_id}/input_items")
async def list_input_items(
    response_id: str,
    context: Context,
    store: Store,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
    after: str | None = None,
) -> Response:
    """List the whole conversation before a stored response."""
    record = await store.get(context.owner, response_id, "response_id")
    return json_reply(list_items(record, ListPage(limit, after, order)))


@router.post("/v1/responses/{response_id}/cancel")
async def cancel_response(
    response_id: str, context: Context, store: Store, background: Background
) -> Response:
    """Stop a background response. It keeps its output so far, and one that has ended stays so."""
    await store.get_response(context.owner, response_id)
    if not is_background(response_id):
        raise InvalidRequest("Only a background response can be cancelled.", param="response_id")
    await background.cancel(context, response_id)
    return json_reply(await store.get_response(context.owner, response_id))


@router.delete("/v1/responses/{response_id}")
async def delete_response(
    response_id: str, context: Context, store: Store, background: Background
) -> Deleted:
    """Delete a stored response, and stop it if it runs. Only the key that made it can."""
    if is_background(response_id):
        await store.get_response(context.owner, response_id)
        await background.cancel(context, response_id, and_delete=True)
    else:
        await store.delete(context.owner, response_id)
    return Deleted(id=response_id, object="response", deleted=True)


def list_items(record: StoredResponse, page: ListPage) -> dict[str, Any]:
    """Return a page of the items. One with no id, or with an earlier one's, gets its own."""
    items: dict[str, dict[str, Any]] = {}
    for index, item in enumerate(record.input):
        is_usable = item.get("id") and item["id"] not in items
        items[item["id"] if is_usable else item_id("in", record.response["id"], index)] = item
    ids = list(items if page.order == "asc" else reversed(items))
    if page.after:
        if page.after not in items:
            raise invalid_field("after", f"is {quote(page.after)}, which is none of the items.")
        ids = ids[ids.index(page.after) + 1 :]
    data = [_in_full(items[each]) | {"id": each} for each in ids[: page.limit]]
    return list_body(data, has_more=len(ids) > page.limit)


def _in_full(item: dict[str, Any]) -> dict[str, Any]:
    """Return an item with what a request may leave out."""
    item = {"type": "message", "status": "completed"} | item
    if item["type"] != "message":
        return item
    text: dict[str, Any] = {"type": "input_text"}
    if item["role"] == "assistant":
        text = {"type": "output_text", "annotations": [], "logprobs": []}
    parts = item["content"]
    parts = [{"text": parts}] if isinstance(parts, str) else parts
    return item | {"content": [part | text if "text" in part else part for part in parts]}
