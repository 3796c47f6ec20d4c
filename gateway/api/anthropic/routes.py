"""Anthropic's Messages API."""

from collections.abc import Iterator

from starlette.responses import Response
from typing_extensions import TypedDict

from corral.gateway.api.anthropic.input import MessagesInput
from corral.gateway.api.anthropic.output import MessageWriter
from corral.gateway.api.fields.constraints import FlatFormat
from corral.gateway.api.fields.generation import Budget, GenerationFields, budget
from corral.gateway.api.fields.openings import opening_of
from corral.gateway.constraints.parts import Part
from corral.gateway.generation.answering import AnyRequest, prepare_generation
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.inputs import chat_tokens
from corral.gateway.http.routing import Context, new_router
from corral.gateway.http.sse import generation_reply
from corral.gateway.prompt.encoding import count

router = new_router("Anthropic")


class MessagesRequest(MessagesInput, GenerationFields):
    refused = {**GenerationFields.refused, **MessagesInput.refused}

    max_tokens: Budget | None = None
    stop_sequences: list[str] = []
    output_format: FlatFormat | None = None

    def stop_strings(self) -> list[str]:
        return super().stop_strings() + self.stop_sequences

    def formats(self) -> Iterator[Part]:
        if self.output_config.format:
            yield from self.output_config.format.parts("output_config.format")
        if self.output_format:
            yield from self.output_format.parts("output_format")

    async def to_request(self, context: RequestContext) -> AnyRequest:
        model = await context.model_to_run(
            self.model, "generation", lambda: opening_of(self.messages)
        )
        limits = context.limits
        limits.check("max_stop_strings", "stop_sequences", len(self.stop_sequences), "strings")
        conversation, toolbox = await context.threads.run_unless_small(self.conversation)
        return await self.chat_request(
            context,
            model,
            conversation,
            self.tool_choice.to_choice(toolbox),
            self.constraint(limits, *self.formats()),
            max_tokens=budget(self.max_tokens, "max_tokens"),
        )


class MessageTokens(TypedDict):
    input_tokens: int


@router.post("/v1/messages")
async def create_message(body: MessagesRequest, context: Context) -> Response:
    """Generate the next message of a conversation, whole or as a stream of events."""
    generation = await prepare_generation(context, body.to_request)
    is_omitted = body.thinking is not None and body.thinking.display == "omitted"
    writer = MessageWriter(generation, body.stop_strings(), omits_thinking=is_omitted)
    return await generation_reply(generation, writer, stream=body.stream)


@router.post("/v1/messages/count_tokens", tags=["Counting"])
async def count_tokens(body: MessagesInput, context: Context) -> MessageTokens:
    """Count the tokens of the prompt that `/v1/messages` would build from this input."""
    pool = await context.find_pool(body.model, lambda: opening_of(body.messages))
    conversation, _ = await context.threads.run_unless_small(body.conversation)
    return MessageTokens(input_tokens=await chat_tokens(context, pool, conversation, count))
