"""OpenAI's chat completions."""

from typing import Any, Literal

from starlette.responses import Response

from corral.gateway.api.fields.conversation import ChatMessage, PromptOptions
from corral.gateway.api.fields.logprobs import Alternatives, alternatives, entries
from corral.gateway.api.openai.choices import GenerationRequest, Shape, reply
from corral.gateway.generation.inputs import ToolChoice, plan_turn
from corral.gateway.generation.request import Generation
from corral.gateway.http.bodies import Body
from corral.gateway.http.replies import encode
from corral.gateway.http.routing import Current, new_router
from corral.gateway.output.answer import Delta, ScoredToken
from corral.gateway.prompt.conversation import ToolCall

router = new_router("OpenAI")

_TEXT_CHOICE = b'{"index":%d,"delta":{"content":%b},"logprobs":null,"finish_reason":null}'


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatRequest(GenerationRequest, PromptOptions):
    refused = {
        **GenerationRequest.refused,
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
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True

    def choice_of_tools(self) -> ToolChoice:
        if isinstance(self.tool_choice, NamedTool):
            return ToolChoice("required", (self.tool_choice.function.name,), parallel=False)
        return ToolChoice(self.tool_choice, parallel=self.parallel_tool_calls)


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, exchange: Current) -> Response:
    pool, limits = exchange.pool(body.model, kind="generation"), exchange.limits
    settings = body.settings(pool, limits, pool.model.stop_strings) | body.amounts(limits)
    settings["logprobs"] = alternatives(
        body.top_logprobs, limits, asked=body.logprobs, how="logprobs to be true"
    )
    conversation = body.conversation(body.messages)
    generation = await plan_turn(
        exchange, conversation, body.choice_of_tools(), body.constraint(limits), **settings
    )
    writer = _Writer(generation)
    shape = Shape(
        "chatcmpl",
        "chat.completion",
        "chat.completion.chunk",
        writer.whole,
        writer.chunks,
        _TEXT_CHOICE,
    )
    return await reply(body, await exchange.start(generation), shape)


class _Writer:
    def __init__(self, generation: Generation) -> None:
        self._tokenizer = generation.pool.model.tokenizer
        self._with_logprobs = generation.logprobs is not None
        self._calls_sent: dict[int, int] = {}

    def whole(self, answer: Delta) -> dict[str, Any]:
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

    def chunks(self, delta: Delta) -> list[bytes]:
        """The role and the finish get chunks of their own, as clients know them from OpenAI."""
        index, chunks = delta.index, []
        if index not in self._calls_sent:
            self._calls_sent[index] = 0
            chunks.append(_chunk(index, {"role": "assistant", "content": ""}))
        if delta.reasoning:
            chunks.append(_chunk(index, {"reasoning_content": delta.reasoning}))
        if delta.tokens:
            chunks.append(_chunk(index, {"content": delta.text}, self._logprobs(delta.tokens)))
        elif delta.text:
            chunks.append(_TEXT_CHOICE % (index, encode(delta.text)))
        for call in delta.calls:
            chunks.append(
                _chunk(index, {"tool_calls": [{"index": self._calls_sent[index], **_call(call)}]})
            )
            self._calls_sent[index] += 1
        if delta.finish:
            chunks.append(_chunk(index, {}, finish=delta.finish))
        return chunks

    def _logprobs(self, tokens: list[ScoredToken]) -> dict[str, Any]:
        return {"content": entries(tokens, self._tokenizer), "refusal": None}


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
