"""Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Literal

from starlette.responses import Response
from typing_extensions import TypedDict

from corral.errors import InvalidRequest
from corral.gateway.api.anthropic.input import MessagesInput
from corral.gateway.api.anthropic.output import MessageWriter
from corral.gateway.api.fields.constraints import FlatFormat
from corral.gateway.api.fields.generation import Budget, GenerationFields, budget
from corral.gateway.constraints.parts import Part
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.inputs import chat_input, chat_tokens
from corral.gateway.generation.request import GenerationRequest
from corral.gateway.generation.run import generate
from corral.gateway.generation.tools import ToolChoice
from corral.gateway.http.bodies import Body
from corral.gateway.http.generations import generation_reply
from corral.gateway.http.routing import Context, new_router
from corral.gateway.prompt.encoding import count

router = new_router("Anthropic")


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def to_choice(self) -> ToolChoice:
        if (self.type == "tool") != (self.name is not None):
            raise InvalidRequest(
                'tool_choice.name and the type "tool" go together.', param="tool_choice"
            )
        if self.type == "tool":
            return ToolChoice("required", (self.name or "",), parallel=False)
        mode = "required" if self.type == "any" else self.type
        return ToolChoice(mode, parallel=not self.disable_parallel_tool_use)


class MessagesRequest(MessagesInput, GenerationFields):
    refused = {**GenerationFields.refused, **MessagesInput.refused}

    max_tokens: Budget | None = None
    stop_sequences: list[str] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    output_format: FlatFormat | None = None

    def stop_strings(self) -> list[str]:
        return super().stop_strings() + self.stop_sequences

    def formats(self) -> Iterator[Part]:
        if self.output_config.format:
            yield from self.output_config.format.parts("output_config.format")
        if self.output_format:
            yield from self.output_format.parts("output_format")

    async def to_request(self, context: RequestContext) -> GenerationRequest:
        pool, limits = context.models.find(self.model, "generation"), context.limits
        limits.check("max_stop_strings", "stop_sequences", len(self.stop_sequences), "strings")
        return GenerationRequest(
            pool=pool,
            stops=self.stops(pool.model, limits, in_chat=True),
            sampling=self.sampling(pool.model),
            max_tokens=budget(self.max_tokens, "max_tokens"),
            input=await chat_input(
                context,
                pool,
                await context.threads.run_unless_small(self.conversation),
                self.tool_choice.to_choice(),
                self.constraint(limits, *self.formats()),
            ),
        )


class MessageTokens(TypedDict):
    input_tokens: int


@router.post("/v1/messages")
async def create_message(body: MessagesRequest, context: Context) -> Response:
    """Generate the next message of a conversation, whole or as a stream of events."""
    generation = await generate(context, await body.to_request(context))
    writer = MessageWriter(generation, body.stop_strings())
    return await generation_reply(generation, writer, stream=body.stream)


@router.post("/v1/messages/count_tokens", tags=["Counting"])
async def count_tokens(body: MessagesInput, context: Context) -> MessageTokens:
    """Count the tokens of the prompt that `/v1/messages` would build from this input."""
    pool = context.models.find(body.model)
    conversation = await context.threads.run_unless_small(body.conversation)
    return MessageTokens(input_tokens=await chat_tokens(context, pool, conversation, count))
