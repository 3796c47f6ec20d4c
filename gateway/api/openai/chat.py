"""OpenAI's chat completions."""

from typing import Any, Literal

from starlette.responses import Response

from corral.gateway.api.fields.conversation import ChatMessage, PromptOptions
from corral.gateway.api.fields.openings import opening_of
from corral.gateway.api.fields.output import Alternatives, alternatives, entries
from corral.gateway.api.openai.choices import ChoicesWriter, CompletionFields
from corral.gateway.generation.answering import AnyRequest, Generation, prepare_generation
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.tools import ToolChoice
from corral.gateway.http.bodies import Body
from corral.gateway.http.replies import encode
from corral.gateway.http.routing import Context, new_router
from corral.gateway.http.sse import generation_reply
from corral.gateway.output.delta import Delta, ScoredToken
from corral.gateway.prompt.conversation import ToolCall

router = new_router("OpenAI")

_TEXT_CHOICE = b'{"index":%d,"delta":{"content":%b},"logprobs":null,"finish_reason":null}'


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ToolSubset(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class ChatRequest(CompletionFields, PromptOptions):
    refused = {
        **CompletionFields.refused,
        **PromptOptions.refused,
        "add_special_tokens": (False,),
        "audio": (),
        "echo": (False,),
        "function_call": ("none",),
        "modalities": (["text"], []),
        "web_search_options": (),
    }

    messages: list[ChatMessage]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True

    def choice_of_tools(self) -> ToolChoice:
        match self.tool_choice:
            case NamedTool(function=function):
                return ToolChoice("required", (function.name,), parallel=False)
            case AllowedTools(allowed_tools=allowed):
                names = tuple(tool.function.name for tool in allowed.tools)
                return ToolChoice(allowed.mode, names, self.parallel_tool_calls)
            case mode:
                return ToolChoice(mode, parallel=self.parallel_tool_calls)

    async def to_request(self, context: RequestContext) -> AnyRequest:
        model = await context.model_to_run(
            self.model, "generation", lambda: opening_of(self.messages)
        )
        limits = context.limits
        return await self.chat_request(
            context,
            model,
            await context.threads.run_unless_small(lambda: self.conversation(self.messages)),
            self.choice_of_tools(),
            self.constraint(limits),
            max_tokens=self.token_budget(),
            n=self.answer_count(limits),
            logprobs=alternatives(
                self.top_logprobs, limits, asked=self.logprobs, how="logprobs to be true"
            ),
        )


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, context: Context) -> Response:
    """Generate the next assistant message of a conversation, whole or as a stream of chunks."""
    generation = await prepare_generation(context, body.to_request)
    writer = ChatWriter(generation, streams_usage=body.streams_usage)
    return await generation_reply(generation, writer, stream=body.stream)


class ChatWriter(ChoicesWriter):
    """Writes answers as assistant messages."""

    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, generation: Generation, *, streams_usage: bool, model: str = "") -> None:
        super().__init__(generation, streams_usage=streams_usage, model=model)
        self._call_ids: dict[int, list[str]] = {}
        """The calls that have begun, for each answer that has."""

    def whole_choice(self, answer: Delta) -> dict[str, Any]:
        answer = answer.with_late_parts()
        message: dict[str, Any] = {"role": "assistant", "content": answer.text, "refusal": None}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.calls:
            message.update(content=answer.text or None, tool_calls=list(map(_call, answer.calls)))
        return {
            "index": answer.index,
            "message": message,
            "logprobs": self._logprobs(answer.tokens) if self._with_logprobs else None,
            "finish_reason": answer.finish,
        }

    def chunk_choices(self, delta: Delta) -> list[bytes]:
        # The role and the finish get chunks of their own, as clients know them from OpenAI.
        index, chunks = delta.index, []
        if delta.late:
            delta = delta.with_late_parts()
        if index not in self._call_ids:
            self._call_ids[index] = []
            chunks.append(_chunk(index, {"role": "assistant", "content": ""}))
        if delta.reasoning:
            chunks.append(_chunk(index, {"reasoning_content": delta.reasoning}))
        if delta.tokens:
            chunks.append(_chunk(index, {"content": delta.text}, self._logprobs(delta.tokens)))
        elif delta.text:
            chunks.append(_TEXT_CHOICE % (index, encode(delta.text)))
        for call in delta.calls:
            begun = self._call_ids[index]
            part: dict[str, Any] = {"function": {"arguments": call.arguments}}
            if call.id not in begun[-1:]:
                begun.append(call.id)
                part = _call(call)
            chunks.append(_chunk(index, {"tool_calls": [{"index": len(begun) - 1, **part}]}))
        if delta.finish:
            chunks.append(_chunk(index, {}, finish=delta.finish))
        return chunks

    def _logprobs(self, tokens: list[ScoredToken]) -> dict[str, Any]:
        return {"content": entries(tokens, self._generation.tokenizer), "refusal": None}


def _call(call: ToolCall) -> dict[str, Any]:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _chunk(
    index: int, delta: dict[str, Any], logprobs: Any = None, finish: str | None = None
) -> bytes:
    return encode({"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish})
