"""OpenAI's Responses API."""

from typing import Any, Literal

from starlette.responses import Response
from typing_extensions import TypedDict

from corral.errors import InvalidRequest, quote
from corral.gateway.api.fields.constraints import FlatFormat
from corral.gateway.api.fields.generation import Budget, GenerationFields, budget
from corral.gateway.api.fields.logprobs import Alternatives, alternatives
from corral.gateway.api.responses.input import ResponsesInput
from corral.gateway.api.responses.output import ResponseWriter
from corral.gateway.api.responses.store import Record
from corral.gateway.generation.inputs import ToolChoice, plan_turn
from corral.gateway.generation.request import Generation
from corral.gateway.http.bodies import Body
from corral.gateway.http.replies import json_reply
from corral.gateway.http.routing import Current, new_router
from corral.gateway.http.sse import EventStream

router = new_router("OpenAI")

_LOGPROBS = "message.output_text.logprobs"


class NamedFunction(Body):
    type: Literal["function"]
    name: str


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedFunction]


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

    max_output_tokens: Budget | None = None
    text: TextOptions = TextOptions()
    tool_choice: Literal["auto", "none", "required"] | NamedFunction | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = []
    top_logprobs: Alternatives = 0
    store: bool | None = None
    metadata: dict[str, str] = {}

    def choice_of_tools(self) -> ToolChoice:
        match self.tool_choice:
            case NamedFunction(name=name):
                return ToolChoice("required", (name,), parallel=False)
            case AllowedTools(mode=mode, tools=tools):
                names = tuple(tool.name for tool in tools)
                return ToolChoice(mode, names, self.parallel_tool_calls)
            case mode:
                return ToolChoice(mode, parallel=self.parallel_tool_calls)

    def echo(self, generation: Generation) -> dict[str, Any]:
        """A response repeats how it was asked for."""
        form = self.text.format.model_dump(by_alias=True, exclude_unset=True)
        same = {"instructions", "max_output_tokens", "metadata", "previous_response_id"}
        same |= {"parallel_tool_calls", "tool_choice", "top_logprobs"}
        return self.model_dump(include=same) | {
            "model": generation.pool.name,
            "temperature": generation.sampling.temperature,
            "top_p": generation.sampling.top_p,
            "text": {"format": {"name": "response"} | form if "schema" in form else form},
            "tools": [tool.model_dump(include=set(type(tool).model_fields)) for tool in self.tools],
            "truncation": "disabled",
        }


class InputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


class Deleted(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, exchange: Current) -> Response:
    pool, limits = exchange.pool(body.model, kind="generation"), exchange.limits
    store = exchange.services.responses
    if body.store and not store.room:
        raise InvalidRequest("store is true, but this gateway stores no responses.", param="store")
    exchange.ignore(f"include.{name}" for name in body.include if name != _LOGPROBS)
    settings = body.settings(pool, limits, pool.model.stop_strings)
    settings["max_tokens"] = budget(body.max_output_tokens, "max_output_tokens")
    settings["logprobs"] = alternatives(
        body.top_logprobs, limits, asked=_LOGPROBS in body.include, how=f"{_LOGPROBS} in include"
    )
    items = await body.items(exchange)
    constraint = body.constraint(limits, *body.text.format.parts("text.format"))
    generation = await plan_turn(
        exchange, body.conversation(items), body.choice_of_tools(), constraint, **settings
    )

    async def keep(response: dict[str, Any]) -> bool:
        history = [item.model_dump(exclude_unset=True) for item in items.values()]
        return await store.put(exchange.owner, Record(1, response, history))

    run = await exchange.start(generation)
    writer = ResponseWriter(run, body.echo(generation), None if body.store is False else keep)
    return EventStream(run, writer) if body.stream else json_reply(await writer.whole())


@router.post("/v1/responses/input_tokens", tags=["Counting"])
async def input_tokens(body: ResponsesInput, exchange: Current) -> InputTokens:
    pool = exchange.pool(body.model)
    ids = await exchange.chat_ids(pool, body.conversation(await body.items(exchange)))
    return InputTokens(object="response.input_tokens", input_tokens=len(ids))


@router.get("/v1/responses/{response_id}")
async def get_response(response_id: str, exchange: Current, stream: str = "false") -> Response:
    if stream.lower() != "false":
        raise InvalidRequest(
            f"stream is {quote(stream)}, but a stored response is only sent whole.", param="stream"
        )
    record = await exchange.services.responses.get(exchange.owner, response_id, "response_id")
    return json_reply(record.response)


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, exchange: Current) -> Deleted:
    await exchange.services.responses.delete(exchange.owner, response_id)
    return Deleted(id=response_id, object="response", deleted=True)
