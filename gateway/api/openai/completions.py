"""OpenAI's text completions."""

from dataclasses import replace
from typing import Any

from pydantic import Field
from starlette.responses import Response

from corral.gateway.api.fields.inputs import Inputs, each_input
from corral.gateway.api.fields.openings import opening_of
from corral.gateway.api.fields.output import Alternatives, finite
from corral.gateway.api.openai.choices import ChoicesWriter, CompletionFields
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.answering import prepare_generation
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.inputs import model_input
from corral.gateway.generation.request import GenerationRequest
from corral.gateway.http.bodies import invalid_field
from corral.gateway.http.replies import encode
from corral.gateway.http.routing import Context, new_router
from corral.gateway.http.sse import generation_reply
from corral.gateway.output.delta import Delta, ScoredToken
from corral.gateway.output.options import AnswerFormat
from corral.gateway.prompt.encoding import Prompt

router = new_router("OpenAI")


class CompletionRequest(CompletionFields):
    refused = {**CompletionFields.refused, "tools": ([],)}

    prompt: Inputs
    suffix: str = Field("", description="The text after the gap that the answer fills.")
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True

    async def to_request(self, context: RequestContext) -> GenerationRequest:
        first = self.prompt[0] if self.prompt and isinstance(self.prompt, list) else self.prompt
        text = first if isinstance(first, str) else None
        pool = await context.pool_to_run(
            self.model, "generation", lambda: opening_of(text or str(self.prompt[:64]))
        )
        if self.has_token_ids or text is None:
            context.check_own_ids(pool)
        limits = context.limits
        limits.check("max_top_logprobs", "logprobs", self.logprobs or 0)
        if self.suffix and self.echo:
            raise invalid_field("echo", "does not go with suffix.")
        stops, constraint = self.stops(pool.model, limits, in_chat=False), self.constraint(limits)
        # A constraint says by itself where the answer ends.
        if self.suffix and not (constraint or self.ignore_eos):
            stops = replace(stops, ids=stops.ids | pool.model.infill().stop_ids)
        form = AnswerFormat(constraint)
        return GenerationRequest(
            pool=pool,
            stops=stops,
            answer_ends=self.answer_ends(pool.model),
            sampling=self.sampling(pool.model),
            n=self.answer_count(limits),
            max_tokens=self.token_budget(echo=self.echo),
            logprobs=self.logprobs,
            echo=self.echo,
            input=await model_input(context, pool, await self._prompts(context, pool), form),
        )

    async def _prompts(self, context: RequestContext, pool: Pool) -> list[Prompt]:
        inputs = each_input(self.prompt, "prompt", context.limits)
        context.limits.check("max_inputs", "prompt times n", len(inputs) * self.n)
        repeated = len(inputs) * len(self.suffix)
        context.limits.check("max_body_bytes", "suffix times prompts", repeated)
        threads = context.threads.for_size(context.size + repeated)
        return await threads.run(lambda: [self._encode(pool, given) for given in inputs])

    def _encode(self, pool: Pool, given: str | list[int]) -> Prompt:
        if isinstance(given, list):
            pool.model.check_ids(given, "prompt")
        parts = pool.model.completion_parts(given, self.suffix, with_bos=self.add_special_tokens)
        text = given if isinstance(given, str) and not self.suffix else None
        return Prompt(pool.gather(parts), continued=True, text=text)


@router.post("/v1/completions")
async def completions(body: CompletionRequest, context: Context) -> Response:
    """Continue one or more raw prompts, with no chat template, whole or as a stream of chunks."""
    generation = await prepare_generation(context, body.to_request)
    writer = CompletionWriter(generation, streams_usage=body.streams_usage)
    return await generation_reply(generation, writer, stream=body.stream)


class CompletionWriter(ChoicesWriter):
    """Writes answers as plain texts."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def whole_choice(self, answer: Delta) -> dict[str, Any]:
        return {
            "index": answer.index,
            "text": answer.text,
            "logprobs": self._logprobs(answer.tokens) if self._with_logprobs else None,
            "finish_reason": answer.finish,
        }

    def chunk_choices(self, delta: Delta) -> list[bytes]:
        return [encode(self.whole_choice(delta))]

    def _logprobs(self, tokens: list[ScoredToken]) -> dict[str, Any]:
        return {
            "tokens": (self._spell(token.id) for token in tokens),
            "token_logprobs": (token.logprob and finite(token.logprob.value) for token in tokens),
            "top_logprobs": map(self._alternatives, tokens),
            "text_offset": (token.offset for token in tokens),
        }

    def _alternatives(self, token: ScoredToken) -> dict[str, float] | None:
        """Return the log-probabilities of the likeliest tokens and the actual one, by spelling.

        Of two tokens with the same spelling, the likelier is kept.
        """
        if token.logprob is None:
            return None
        spelt: dict[str, float] = {}
        for token_id, value in [*token.logprob.alternatives, (token.id, token.logprob.value)]:
            spelt.setdefault(self._spell(token_id), finite(value))
        return spelt

    def _spell(self, token_id: int) -> str:
        spelling = self._generation.tokenizer.bytes_of(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
