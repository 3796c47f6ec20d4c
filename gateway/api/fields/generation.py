"""The fields that say how to generate. Every dialect takes them, beside its own."""

from typing import Annotated, TypeVar

from msgspec.structs import replace
from pydantic import Field

from corral.errors import quote
from corral.gateway.api.fields.constraints import ConstraintFields
from corral.gateway.http.bodies import Int, invalid_field
from corral.gateway.output.options import Stops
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
