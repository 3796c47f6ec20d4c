"""A request of OpenAI's Responses API."""

from collections.abc import Iterator
from typing import Any

from corral.gateway.api.fields.constraints import FlatFormat
from corral.gateway.api.fields.generation import GenerationFields, budget
from corral.gateway.api.fields.openings import opening_of
from corral.gateway.api.fields.output import Alternatives, alternatives
from corral.gateway.api.responses.input import InputItem, ResponsesInput
from corral.gateway.api.responses.tools import ResponsesToolChoice
from corral.gateway.fleet.hosted import Hosted
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.answering import AnyRequest, Generation
from corral.gateway.generation.context import RequestContext
from corral.gateway.http.bodies import Body

_LOGPROBS = "message.output_text.logprobs"
_ENCRYPTED_CONTENT = "reasoning.encrypted_content"


class TextOptions(Body):
    format: FlatFormat = FlatFormat(type="text")


class ResponsesRequest(ResponsesInput, GenerationFields):
    refused = {
        **GenerationFields.refused,
        **ResponsesInput.refused,
        "messages": (),
        "moderation": (),
    }

    scores_text_alone = True

    text: TextOptions = TextOptions()
    tool_choice: ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = []
    top_logprobs: Alternatives = 0
    store: bool | None = None
    background: bool = False
    metadata: dict[str, str] = {}

    @property
    def encodes_reasoning(self) -> bool:
        return _ENCRYPTED_CONTENT in self.include or self.store is False

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        yield from super().unknown_fields(prefix)
        known = (_LOGPROBS, _ENCRYPTED_CONTENT)
        yield from (f"include.{name}" for name in self.include if name not in known)

    async def find_model(
        self, items: dict[str, InputItem], context: RequestContext
    ) -> Pool | Hosted:
        def opening() -> str:
            return opening_of(items.values())

        if self.background:
            return await context.pool_to_run(self.model, "generation", opening, what="background")
        return await context.model_to_run(self.model, "generation", opening)

    async def to_request(self, items: dict[str, InputItem], context: RequestContext) -> AnyRequest:
        model = await self.find_model(items, context)
        limits = context.limits
        limits.check("max_inputs", "metadata", len(self.metadata), "entries")
        return await self.chat_request(
            context,
            model,
            await self.conversation(context, model, items),
            self.tool_set.choice(self.tool_choice, parallel=self.parallel_tool_calls),
            self.constraint(limits, *self.text.format.parts("text.format")),
            max_tokens=budget(self.max_output_tokens, "max_output_tokens"),
            logprobs=alternatives(
                self.top_logprobs,
                limits,
                asked=_LOGPROBS in self.include,
                how=f"{_LOGPROBS} in include",
            ),
        )

    def echo(self, generation: Generation) -> dict[str, Any]:
        """Return the fields in which a response repeats how it was asked for."""
        form = self.text.format.model_dump(by_alias=True, exclude_unset=True)
        same = {"instructions", "max_output_tokens", "metadata", "previous_response_id"}
        same |= {"parallel_tool_calls", "top_logprobs", "truncation"}
        return {
            **self.model_dump(include=same),
            **self.model_dump(include={"tool_choice"}, exclude_none=True),
            **of_model(generation),
            "text": {"format": {"name": "response"} | form if "schema" in form else form},
            "tools": [tool.echo() for tool in self.tools if not tool.is_hosted],
        }


def of_model(generation: Generation) -> dict[str, Any]:
    """Return those fields of a response that change with a fallback."""
    sampling = generation.request.sampling
    return {
        "model": generation.model.name,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
    }
