"""OpenAI's text completions."""

from typing import Any

from starlette.responses import Response

from corral.gateway.api.fields.inputs import Inputs, each_input
from corral.gateway.api.fields.logprobs import Alternatives, finite
from corral.gateway.api.openai.choices import GenerationRequest, Shape, reply
from corral.gateway.constraints.outline import outline
from corral.gateway.generation.request import Generation, Prompt, Reading
from corral.gateway.http.replies import encode
from corral.gateway.http.routing import Current, new_router
from corral.gateway.output.answer import Delta, ScoredToken
from corral.gateway.prompt.model import Model

router = new_router("OpenAI")

_TEXT_CHOICE = b'{"index":%d,"text":%b,"logprobs":null,"finish_reason":null}'


class CompletionRequest(GenerationRequest):
    refused = {**GenerationRequest.refused, "suffix": ("",), "tools": ([],)}

    prompt: Inputs
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True


@router.post("/v1/completions")
async def completions(body: CompletionRequest, exchange: Current) -> Response:
    pool, limits = exchange.pool(body.model, kind="generation"), exchange.limits
    limits.check("max_top_logprobs", "logprobs", body.logprobs or 0)
    settings = body.settings(pool, limits) | body.amounts(limits, echo=body.echo)
    inputs = each_input(body.prompt, "prompt", limits)
    limits.check("max_inputs", "prompt times n", len(inputs) * body.n)
    prompts = await exchange.off_loop(
        lambda: [_prompt(pool.model, body, given) for given in inputs]
    )
    constraint = body.constraint(limits)
    recipe = outline(constraint, None, "never", space_first=False)
    settings.update(
        grammar=await exchange.services.checker.grammar(recipe) if recipe else None,
        reading=Reading(constraint),
    )
    generation = Generation(prompts=prompts, logprobs=body.logprobs, echo=body.echo, **settings)
    writer = _Writer(generation)
    shape = Shape(
        "cmpl", "text_completion", "text_completion", writer.choice, writer.chunks, _TEXT_CHOICE
    )
    return await reply(body, await exchange.start(generation), shape)


def _prompt(model: Model, body: CompletionRequest, given: str | list[int]) -> Prompt:
    if isinstance(given, list):
        return Prompt(model.check_ids(given, "prompt"), continued=True)
    encode = model.raw_ids if body.add_special_tokens else model.tokenizer.encode
    return Prompt(encode(given), continued=True, text=given)


class _Writer:
    def __init__(self, generation: Generation) -> None:
        self._tokenizer = generation.pool.model.tokenizer
        self._with_logprobs = generation.logprobs is not None

    def choice(self, delta: Delta) -> dict[str, Any]:
        return {
            "index": delta.index,
            "text": delta.text,
            "logprobs": self._logprobs(delta.tokens) if self._with_logprobs else None,
            "finish_reason": delta.finish,
        }

    def chunks(self, delta: Delta) -> list[bytes]:
        return [encode(self.choice(delta))]

    def _logprobs(self, tokens: list[ScoredToken]) -> dict[str, Any]:
        return {
            "tokens": [self._spell(token.id) for token in tokens],
            "token_logprobs": [token.logprob and finite(token.logprob.value) for token in tokens],
            "top_logprobs": [self._alternatives(token) for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }

    def _alternatives(self, token: ScoredToken) -> dict[str, float] | None:
        """The likeliest tokens and the actual one. Of two with one spelling, the likelier stays."""
        if token.logprob is None:
            return None
        spelt: dict[str, float] = {}
        for token_id, value in [*token.logprob.alternatives, (token.id, token.logprob.value)]:
            spelt.setdefault(self._spell(token_id), finite(value))
        return spelt

    def _spell(self, token_id: int) -> str:
        spelling = self._tokenizer.bytes_of(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
