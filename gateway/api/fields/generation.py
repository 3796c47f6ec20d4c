"""The fields that say how to generate. Every dialect takes them, beside its own."""

from typing import Annotated, Any, ClassVar, TypeVar

from msgspec.structs import replace
from pydantic import Field

from corral.errors import quote
from corral.gateway.api.fields.constraints import ConstraintFields
from corral.gateway.constraints.parts import Part
from corral.gateway.fleet.hosted import Hosted
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.answering import AnyRequest
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.hosted_request import hosted_request
from corral.gateway.generation.inputs import chat_input
from corral.gateway.generation.request import GenerationRequest
from corral.gateway.generation.tools import ToolChoice
from corral.gateway.http.bodies import Int, Refused, invalid_field
from corral.gateway.output.options import Stops
from corral.gateway.prompt.conversation import Conversation
from corral.gateway.prompt.model import Model
from corral.protocol.profile import AnswerEnds
from corral.protocol.wire import Sampling
from corral.settings import Limits

T = TypeVar("T")

Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Budget = Annotated[
    Int, Field(ge=-1, description="Absent, -1 or beyond the context means the rest of the context.")
]

_AT_PROVIDERS = {"temperature", "top_p", "seed"}
_PENALTIES = {"presence_penalty", "frequency_penalty"}
# Each has its values that change nothing.
_NOT_AT_PROVIDERS: Refused = {
    "top_k": (-1, 0),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "min_tokens": (0,),
    "ignore_eos": (False,),
    "logit_bias": ({},),
    "stop_token_ids": ([],),
}


class GenerationFields(ConstraintFields):
    # A dialect's own spellings are fields of its request, and so are not refused there.
    refused = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "best_of": (1,),
        "grammar": ("",),
        "include_stop_str_in_output": (False,),
        "ebnf": (),
        "json_schema": (),
        "regex": (),
        "logits_processors": ([],),
        "max_new_tokens": (),
        "max_output_tokens": (),
        "max_completion_tokens": (),
        "max_tokens": (),
        "n": (1,),
        "stop_sequences": ([],),
        "n_predict": (-1,),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "repeat_penalty": (1,),
        "skip_special_tokens": (True,),
        "truncate_prompt_tokens": (),
        "typical_p": (1,),
        "use_beam_search": (False,),
    }

    scores_text_alone: ClassVar[bool] = False
    """Whether the dialect has no place for the log-probabilities of reasoning and calls."""

    model: str | None = None
    stream: bool = False
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    min_tokens: Annotated[Int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[Int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    seed: Int | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}

    async def chat_request(
        self,
        context: RequestContext,
        model: Pool | Hosted,
        conversation: Conversation,
        tool_choice: ToolChoice,
        constraint: Part | None,
        *,
        max_tokens: int | None,
        n: int = 1,
        logprobs: int | None = None,
    ) -> AnyRequest:
        """Return the request for a conversation's next turn, for workers or for a provider."""
        if isinstance(model, Hosted):
            if logprobs is not None:
                raise model.lacks("logprobs", "logprobs")
            return await hosted_request(
                context,
                model,
                conversation,
                tool_choice,
                constraint,
                sampling=self._hosted_sampling(model, context.limits),
                n=n,
                max_tokens=max_tokens,
            )
        if self.has_token_ids:
            context.check_own_ids(model)
        return GenerationRequest(
            pool=model,
            stops=self.stops(model.model, context.limits, in_chat=True),
            answer_ends=self.answer_ends(model.model),
            sampling=self.sampling(model.model),
            n=n,
            max_tokens=max_tokens,
            logprobs=logprobs,
            logprobs_of_text_alone=self.scores_text_alone,
            input=await chat_input(context, model, conversation, tool_choice, constraint),
        )

    @property
    def has_token_ids(self) -> bool:
        return bool(self.logit_bias or self.stop_token_ids)

    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def stops(self, model: Model, limits: Limits, *, in_chat: bool) -> Stops:
        """Return the request's stops together with the model's own.

        The template's stop strings mark the end of a turn, so they apply only in chat.
        """
        strings = self.stop_strings()
        limits.check("max_stop_strings", "stop", len(strings), "strings")
        ids = frozenset(model.check_ids(self.stop_token_ids, "stop_token_ids"))
        limits.check("max_stop_strings", "stop_token_ids", len(ids), "ids")
        if not self.ignore_eos:
            ids |= model.stop_ids
            strings = [*strings, *model.answer_ends.stop_strings]
            strings += model.stop_strings if in_chat else ()
        return Stops(ids, tuple(filter(None, strings)))

    def answer_ends(self, model: Model) -> AnswerEnds:
        """Return where the checkpoint ends an answer. Any `min_tokens` replaces its minimum."""
        if self.min_tokens is None:
            return model.answer_ends
        return replace(model.answer_ends, min_tokens=self.min_tokens, min_length=0)

    def sampling(self, model: Model) -> Sampling:
        """Return the request's sampling, with the checkpoint's defaults where it says nothing."""
        default = model.sampling
        logit_bias = {_token_id(key): bias for key, bias in self.logit_bias.items()}
        model.check_ids(list(logit_bias), "logit_bias")
        for token_id, bias in default.logit_bias.items():
            logit_bias[token_id] = logit_bias.get(token_id, 0) + bias
        return Sampling(
            temperature=_or_default(self.temperature, default.temperature),
            top_k=0 if self.top_k == -1 else _or_default(self.top_k, default.top_k),
            top_p=_or_default(self.top_p, default.top_p),
            min_p=_or_default(self.min_p, default.min_p),
            seed=self.seed,
            repetition_penalty=_or_default(self.repetition_penalty, default.repetition_penalty),
            presence_penalty=_or_default(self.presence_penalty, default.presence_penalty),
            frequency_penalty=_or_default(self.frequency_penalty, default.frequency_penalty),
            logit_bias=logit_bias,
            min_tokens=self.min_tokens or 0,
            rules=default.rules,
            cutoffs=default.cutoffs,
        )

    def _hosted_sampling(self, model: Hosted, limits: Limits) -> dict[str, Any]:
        """Return the fields that every provider applies, and refuse those that one might drop."""
        for name, harmless in _NOT_AT_PROVIDERS.items():
            if getattr(self, name) not in (None, *harmless):
                raise model.lacks(name, name)
        stop = list(filter(None, self.stop_strings()))
        limits.check("max_stop_strings", "stop", len(stop), "strings")
        # Many clients always send penalties of 0, and Gemini refuses even those.
        penalties = {name for name in _PENALTIES if getattr(self, name)}
        given = self.model_dump(include=_AT_PROVIDERS | penalties, exclude_none=True)
        return given | {"stop": stop} if stop else given


def budget(max_tokens: int | None, param: str, *, echo: bool = False) -> int | None:
    """Return a request's `max_tokens` from the value of the field that is named `param`."""
    if max_tokens == 0 and not echo:
        raise invalid_field(
            param, "is 0, which is only for echo; use at least 1, or -1 for no limit."
        )
    return None if max_tokens == -1 else max_tokens


def _or_default(given: T | None, default: T) -> T:
    return default if given is None else given


def _token_id(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        raise invalid_field(
            "logit_bias", f"has the key {quote(key)}; its keys are token ids."
        ) from None
