"""The typed request that every dialect builds. One that exists is known to be servable."""

import functools
import hashlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from corral.errors import InvalidRequest
from corral.gateway.accounts.quotas import Demand
from corral.gateway.constraints.parts import Criterion
from corral.gateway.fleet.pool import Pool
from corral.gateway.output.options import AnswerFormat, OutputOptions, Stops
from corral.gateway.prompt.encoding import Prompt
from corral.protocol.profile import AnswerEnds
from corral.protocol.wire import Sampling, Submit
from corral.settings import Limits, flag_name

# A retry is sampled more freely than the attempt before it, but only among likely tokens.
_RETRY_TEMPERATURES = (0.8, 1.1, 1.4)
_RETRY_TOP_K = 40


@dataclass(frozen=True)
class ModelInput:
    """The prompts as token ids, and the form that their answers take."""

    prompts: list[Prompt]
    format: AnswerFormat
    grammar: str | None
    """The compiled grammar that enforces `format`, if it needs one."""
    checked: dict[str, Criterion] = field(default_factory=dict)
    """The constraints that the grammar does not enforce whole, by their place in the request."""
    choose_call_or_answer: "Callable[[bool | None], Awaitable[ModelInput]] | None" = None
    """Returns the input with or without tool calls. Given None, it asks what the model wants."""


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """What to generate, whichever dialect asked. Making one checks that the model can."""

    pool: Pool
    stops: Stops
    answer_ends: AnswerEnds
    sampling: Sampling
    n: int = 1
    max_tokens: int | None = None
    """None is the rest of the context."""
    logprobs: int | None = None
    """How many alternatives to report for each token. None reports no log-probabilities."""
    logprobs_of_text_alone: bool = False
    echo: bool = False
    call_seed: str | None = None
    input: ModelInput
    """Dialects prepare it last, so that any other wrong field is refused before that work."""

    def __post_init__(self) -> None:
        if self.input.grammar:
            self._check_stops()
        for index, prompt in enumerate(self.input.prompts):
            self._check_prompt(index, prompt)

    @functools.cached_property
    def echoed_tokens(self) -> int:
        """The tokens of the prompts that the reply repeats, over all answers."""
        return self.n * sum(len(prompt.ids) for prompt in self.input.prompts) if self.echo else 0

    @property
    def logprobs_per_token(self) -> int:
        return 0 if self.logprobs is None else 1 + self.logprobs

    def check_reply(self, limits: Limits, generated: int = 0) -> None:
        """Refuse a reply that is too big to hold with this many generated tokens in it."""
        tokens = self.echoed_tokens + generated
        for limit, amount, unit in (
            ("max_reply_tokens", tokens, "tokens"),
            ("max_reply_logprobs", tokens * self.logprobs_per_token, "log-probabilities"),
        ):
            if amount > (allowed := getattr(limits, limit)):
                raise InvalidRequest(
                    f"The reply would hold at least {amount} {unit}; the limit is {allowed} "
                    f"({flag_name(limit)}). Ask for fewer answers or alternatives at a time"
                    + (", or for a stream." if generated else ".")
                )

    def submits(self) -> Iterator[Submit]:
        """Yield the `n` sequences of the first prompt, then those of the second, and so on."""
        return map(self._submit, range(len(self.input.prompts) * self.n))

    def retry(self, index: int, attempt: int, spent: int) -> Submit | None:
        """Return the sequence for an answer's next attempt, or None if no tokens are left for it.

        An answer's attempts share its `max_tokens`, so `demand` holds however many there are.
        The first retry is attempt 1, and `spent` is the tokens of all attempts before.
        """
        first = self._submit(index)
        sampling = first.sampling
        if (budget := first.max_tokens - spent) < max(sampling.min_tokens, 1):
            return None
        # A greedy request expects the same reply each time, so its retries are seeded too.
        is_random = sampling.seed is None and sampling.temperature
        seed = None if is_random else self.sampling.seed or 0
        freer = replace(
            sampling,
            temperature=max(sampling.temperature, _RETRY_TEMPERATURES[:attempt][-1]),
            top_k=max(sampling.top_k, _RETRY_TOP_K),
            top_p=1.0,
            min_p=0.0,
            seed=_derive_seed(seed, index % self.n, attempt),
        )
        return replace(first, max_tokens=budget, sampling=freer)

    def demand(self) -> Demand:
        """Return the most tokens that the request can use."""
        sizes = [(len(prompt.ids), self._budget(prompt)) for prompt in self.input.prompts]
        return Demand(
            total=sum(prompt + self.n * answer for prompt, answer in sizes),
            one_answer=max(prompt + answer for prompt, answer in sizes),
        )

    def span_attributes(self) -> dict[str, int | float]:
        """Return the request's settings under the names of OpenTelemetry's GenAI conventions."""
        sampling = self.sampling
        values = {
            "max_tokens": self.max_tokens,
            "temperature": float(sampling.temperature),
            "top_p": float(sampling.top_p),
            "choice.count": self.n if self.n > 1 else None,
        }
        return {f"gen_ai.request.{k}": value for k, value in values.items() if value is not None}

    def output_options(self) -> OutputOptions:
        return OutputOptions(
            format=self.input.format,
            stops=self.stops,
            min_tokens=self.sampling.min_tokens,
            echo=self.echo,
            with_logprobs=self.logprobs is not None,
            logprobs_of_text_alone=self.logprobs_of_text_alone,
            call_seed=self.call_seed,
        )

    def _submit(self, index: int) -> Submit:
        prompt = self.input.prompts[index // self.n]
        ends, budget = self.answer_ends, self._budget(prompt)
        # The end token is not generated, so that an answer which was cut is reported as cut.
        if ends.keeps_last_place and budget > max(self.sampling.min_tokens, 1):
            budget -= 1
        min_tokens = min(max(ends.min_tokens, ends.min_length - len(prompt.ids)), budget)
        return Submit(
            prompt.ids,
            budget,
            stop_ids=self.stops.ids,
            sampling=replace(
                self.sampling,
                seed=_derive_seed(self.sampling.seed, index % self.n),
                min_tokens=min_tokens,
            ),
            logprobs=self.logprobs,
            grammar=self.input.grammar,
            score_from=1 if self.echo and self.logprobs is not None else None,
            images=prompt.images,
        )

    def _check_prompt(self, index: int, prompt: Prompt) -> None:
        if not prompt.ids:
            param = f"prompt[{index}]" if len(self.input.prompts) > 1 else "prompt"
            raise InvalidRequest(
                f"{param} is empty; the model needs at least one token.", param=param
            )
        self.pool.check_room(len(prompt.ids), needed=0 if self.max_tokens == 0 else 1)
        if self.sampling.min_tokens > (budget := self._budget(prompt)):
            raise InvalidRequest(
                f"min_tokens is {self.sampling.min_tokens}, but max_tokens and the context "
                f"leave room for {budget}.",
                param="min_tokens",
            )

    def _check_stops(self) -> None:
        """Refuse stop ids under which a constraint would end nowhere, or in the wrong place."""
        model = self.pool.model
        if not (model.stop_ids and model.stop_ids <= self.stops.ids):
            raise InvalidRequest(
                "A constraint needs the model's stop ids: leave out ignore_eos.", param="ignore_eos"
            )
        if textual := self.stops.ids - model.stop_ids - model.tokenizer.hidden_ids:
            raise InvalidRequest(
                f"stop_token_ids holds {min(textual)}, which is text that a constraint may need.",
                param="stop_token_ids",
            )

    def _budget(self, prompt: Prompt) -> int:
        room = self.pool.context_length - len(prompt.ids)
        return room if self.max_tokens is None else min(self.max_tokens, room)


def _derive_seed(seed: int | None, *numbers: int) -> int | None:
    """Hashed, not added: the second answer of seed 1 must not be the first of seed 2."""
    if seed is None:
        return None
    digest = hashlib.sha256(" ".join(map(str, (seed, *numbers))).encode()).digest()
    return int.from_bytes(digest[:7])
