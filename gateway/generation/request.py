"""A request that is known to be servable, whichever dialect it came in."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from corral.errors import ContextLengthExceeded, InvalidRequest
from corral.gateway.constraints.outline import Thinking, ToolUse
from corral.gateway.constraints.parts import Choice, Part
from corral.gateway.fleet.fleet import Pool
from corral.protocol.wire import Sampling, Submit


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    continued: bool
    """The answer goes on with the prompt's text, rather than starting a turn of its own."""
    text: str | None = None
    """As the client wrote it, if it did."""


@dataclass(frozen=True)
class Reading:
    """What to expect in an answer's text."""

    constraint: Part | None = None
    tool_use: ToolUse | None = None
    thinking: Thinking | None = None
    """None outside chat, where <think> is only text."""

    @property
    def promises_form(self) -> bool:
        """A choice of one only dictates what the model says, which is then read like any output."""
        dictated = isinstance(self.constraint, Choice) and len(self.constraint.options) == 1
        return self.constraint is not None and not dictated

    @property
    def spoilt_by_a_cut(self) -> bool:
        return self.promises_form or (self.tool_use is not None and self.tool_use.required)

    @property
    def may_have_reasoning(self) -> bool:
        """Where the grammar has no place for it, a <think> is part of the promised form."""
        return self.thinking is not None and not (self.thinking == "never" and self.promises_form)


@dataclass(frozen=True, kw_only=True)
class Generation:
    pool: Pool
    prompts: list[Prompt]
    sampling: Sampling
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...] = ()
    max_tokens: int | None = None
    n: int = 1
    logprobs: int | None = None
    echo: bool = False
    grammar: str | None = None
    reading: Reading = Reading()

    def __post_init__(self) -> None:
        if self.grammar:
            self._check_stops()
        for index, prompt in enumerate(self.prompts):
            if not prompt.ids:
                param = f"prompt[{index}]" if len(self.prompts) > 1 else "prompt"
                raise InvalidRequest(
                    f"{param} is empty; the model needs at least one token.", param=param
                )
            check_room(self.pool, len(prompt.ids), needed=0 if self.max_tokens == 0 else 1)
            if self.sampling.min_tokens > (budget := self._budget(prompt)):
                raise InvalidRequest(
                    f"min_tokens is {self.sampling.min_tokens}, but max_tokens and the context "
                    f"leave room for {budget}.",
                    param="min_tokens",
                )

    def submits(self) -> Iterator[Submit]:
        """The n answers to the first prompt, then those to the second, and so on."""
        for prompt in self.prompts:
            for choice in range(self.n):
                yield Submit(
                    prompt.ids,
                    self._budget(prompt),
                    stop_ids=self.stop_ids,
                    sampling=replace(self.sampling, seed=self._seed(choice)),
                    logprobs=self.logprobs,
                    grammar=self.grammar,
                    score_from=1 if self.echo and self.logprobs is not None else None,
                )

    def _check_stops(self) -> None:
        """A constraint ends on one of the model's stop ids, and must not end anywhere else."""
        model = self.pool.model
        if not (model.stop_ids and model.stop_ids <= self.stop_ids):
            raise InvalidRequest(
                "A constraint needs the model's stop ids: leave out ignore_eos.", param="ignore_eos"
            )
        if textual := self.stop_ids - model.stop_ids - model.tokenizer.hidden_ids:
            raise InvalidRequest(
                f"stop_token_ids holds {min(textual)}, which is text that a constraint may need.",
                param="stop_token_ids",
            )

    def _budget(self, prompt: Prompt) -> int:
        room = self.pool.context_length - len(prompt.ids)
        return room if self.max_tokens is None else min(self.max_tokens, room)

    def _seed(self, choice: int) -> int | None:
        """Hashed, not added: the second answer of seed 1 must not be the first of seed 2."""
        if self.sampling.seed is None:
            return None
        digest = hashlib.sha256(f"{self.sampling.seed} {choice}".encode()).digest()
        return int.from_bytes(digest[:7])


def check_room(pool: Pool, prompt_tokens: int, needed: int) -> None:
    if prompt_tokens + needed > pool.context_length:
        raise ContextLengthExceeded(
            f"The prompt has {prompt_tokens} tokens, which leaves no room for an answer: the "
            f"maximum context length of {pool.name} is {pool.context_length} tokens. Shorten it."
        )
