"""OpenAI's Responses API."""

from typing import Annotated, Any, Literal

from fastapi import Depends, Request
from starlette.responses import Response
from typing_extensions import TypedDict

from corral.errors import InvalidRequest, quote
from corral.gateway.api.fields.constraints import FlatFormat
from corral.gateway.api.fields.generation import GenerationFields, budget
from corral.gateway.api.fields.logprobs import Alternatives, alternatives
from corral.gateway.api.responses.input import InputItem, ResponsesInput
from corral.gateway.api.responses.output import ResponseWriter
from corral.gateway.api.responses.store import Record, ResponseStore
from corral.gateway.api.responses.tools import ResponsesToolChoice
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.inputs import chat_input, chat_tokens
from corral.gateway.generation.request import GenerationRequest
from corral.gateway.generation.run import prepare_generation
from corral.gateway.http.bodies import Body
from corral.gateway.http.generations import generation_reply
from corral.gateway.http.replies import json_reply
from corral.gateway.http.routing import Context, new_router
from corral.gateway.prompt.encoding import count

router = new_router("OpenAI")

_LOGPROBS = "message.output_text.logprobs"
_ENCRYPTED_CONTENT = "reasoning.encrypted_content"


async def _store(request: Request) -> ResponseStore:
    store: ResponseStore = request.app.state.responses
    return store


Store = Annotated[ResponseStore, Depends(_store)]


class TextOptions(Body):
    format: FlatFormat = FlatFormat(type="text")


class ResponsesRequest(ResponsesInput, GenerationFields):
    refused = {
        **GenerationFields.refused,
        **ResponsesInput.refused,
        "background": (False,),
        "messages": (),
        "moderation": (),
    }

    text: TextOptions = TextOptions()
    tool_choice: ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = []
    top_logprobs: Alternatives = 0
    store: bool | None = None
    metadata: dict[str, str] = {}

    async def to_request(
        self, context: RequestContext, pool: Pool, items: dict[str, InputItem]
    ) -> GenerationRequest:
        limits = context.limits
        limits.check("max_inputs", "metadata", len(self.metadata), "entries")
        return GenerationRequest(
            pool=pool,
            stops=self.stops(pool.model, limits, in_chat=True),
            sampling=self.sampling(pool.model),
            max_tokens=budget(self.max_output_tokens, "max_output_tokens"),
            logprobs=alternatives(
                self.top_logprobs,
                limits,
                asked=_LOGPROBS in self.include,
                how=f"{_LOGPROBS} in include",
            ),
            logprobs_of_text_alone=True,
            input=await chat_input(
                context,
                pool,
                await self.conversation(context, pool, items),
                self.tool_set.choice(self.tool_choice, parallel=self.parallel_tool_calls),
                self.constraint(limits, *self.text.format.parts("text.format")),
            ),
        )

    def echo(self, request: GenerationRequest) -> dict[str, Any]:
        """Return the fields in which a response repeats how it was asked for."""
        form = self.text.format.model_dump(by_alias=True, exclude_unset=True)
        same = {"instructions", "max_output_tokens", "metadata", "previous_response_id"}
        same |= {"parallel_tool_calls", "top_logprobs", "truncation"}
        return (
            self.model_dump(include=same)
            | self.model_dump(include={"tool_choice"}, exclude_none=True)
            | {
                "model": request.pool.name,
                "temperature": request.sampling.temperature,
                "top_p": request.sampling.top_p,
                "text": {"format": {"name": "response"} | form if "schema" in form else form},
                "tools": [tool.echo() for tool in self.tools if not tool.is_hosted],
            }
        )


class InputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


class Deleted(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, context: Context, store: Store) -> Response:
    """Generate a response, whole or as a stream of events.

    Unless `store` is false, it is stored if there is room, so that `previous_response_id` can
    continue from it.
    """
    context.models.find(body.model, "generation")
    if body.store and not store.room:
        raise InvalidRequest("store is true, but this gateway stores no responses.", param="store")
    context.ignore(
        f"include.{name}" for name in body.include if name not in (_LOGPROBS, _ENCRYPTED_CONTENT)
    )
    items = await body.items(context, store)

    async def to_request(context: RequestContext) -> GenerationRequest:
        return await body.to_request(context, context.models.find(body.model, "generation"), items)

    async def keep(response: dict[str, Any]) -> bool:
        history = await context.threads.run_unless_small(
            lambda: [item.model_dump(exclude_unset=True) for item in items.values()]
        )
        return await store.put(context.owner, Record(1, response, history))

    generation = await prepare_generation(context, to_request)
    writer = ResponseWriter(
        generation,
        body.echo(generation.request),
        body.tool_set.origins,
        None if body.store is False else keep,
        encodes_reasoning=_ENCRYPTED_CONTENT in body.include or body.store is False,
    )
    return await generation_reply(generation, writer, stream=body.stream)


@router.post("/v1/responses/input_tokens", tags=["Counting"])
async def input_tokens(body: ResponsesInput, context: Context, store: Store) -> InputTokens:
    """Count the tokens of the prompt that `/v1/responses` would build from this input."""
    pool = context.models.find(body.model)
    items = await body.items(context, store)
    conversation = await body.conversation(context, pool, items)
    tokens = await chat_tokens(context, pool, conversation, count)
    return InputTokens(object="response.input_tokens", input_tokens=tokens)


@router.get("/v1/responses/{response_id}")
async def get_response(
    response_id: str, context: Context, store: Store, stream: str = "false"
) -> Response:
    """Return a stored response. Only the key that made it can read it."""
    if stream.lower() != "false":
        raise InvalidRequest(
            f"stream is {quote(stream)}, but a stored response is only sent whole.", param="stream"
        )
    record = await store.get(context.owner, response_id, "response_id")
    return json_reply(record.response)


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, context: Context, store: Store) -> Deleted:
    """Delete a stored response. Only the key that made it can delete it."""
    await store.delete(context.owner, response_id)
    return Deleted(id=response_id, object="response", deleted=True)
