"""A sequence that is being generated, and the part of it that one step computes."""

import functools
import itertools
import time
from dataclasses import dataclass, field, replace
from typing import Any

from corral.protocol.wire import Logprob, Output, Submit
from corral.workers.engines.hf.scheduling.drafting import PromptLookup
from corral.workers.engines.hf.vision.prompt import PromptImages
from corral.workers.sampling.grammar import Matcher
from corral.workers.sampling.history import History


class Sequence(History[list[int]]):
    """A sequence in the HF engine: its tokens, its cache blocks and what it has reported."""

    def __init__(
        self, submit: Submit, matcher: Matcher | None = None, images: PromptImages | None = None
    ) -> None:
        super().__init__(submit, submit.prompt_ids + submit.resume_ids)
        self.matcher = matcher
        self.images = images or PromptImages()
        self.computed = 0
        """How many of the tokens the KV cache holds, counting the step in progress but no draft."""
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []
        self.published = 0
        """How many of the blocks have been offered for reuse."""
        self.slot = 0
        """Where a hybrid model's states are, while the sequence runs."""
        self.snapshot_places: list[int] = []
        """The places in the prompt at which its states are to be saved."""
        self.latest_snapshot = b""
        self.stock_cache: Any = None
        self.cached_tokens: int | None = None
        self.arrived = time.monotonic()
        self.queue_seconds = 0.0
        self.prompt_logprobs: list[Logprob] = []
        self._reported = False
        self._known = len(self.tokens)
        """How many of the tokens the gateway has."""
        # Forced tokens are fed in one step, unless each needs a log-probability of its own.
        self._skips_ahead = submit.logprobs is None
        if matcher and self._skips_ahead and self.room:
            # One is left to be chosen, so that every sequence goes through a step.
            self.tokens += matcher.take_forced(self.room - 1)

    @functools.cached_property
    def lookup(self) -> PromptLookup:
        return PromptLookup(self.tokens)

    @functools.cached_property
    def cache_salt(self) -> str:
        """Only sequences that agree in this share blocks and states. An adapter changes both."""
        adapter = self.submit.adapter
        return f"{adapter.digest if adapter else ''} {self.submit.cache_salt}"

    @property
    def room(self) -> int:
        return self.submit.max_tokens - self.generated

    @property
    def may_stop(self) -> bool:
        # A constraint that is complete outranks min_tokens.
        return super().may_stop or bool(self.matcher and self.matcher.complete)

    @property
    def unscored(self) -> range:
        """The positions whose logits the prompt's log-probabilities still need."""
        if self.submit.score_from is None:
            return range(0)
        first = self.submit.score_from - 1 + len(self.prompt_logprobs)
        return range(first, len(self.submit.prompt_ids) - 1)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache, which holds no logits."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def advance(self, token_id: int, logprobs: list[Logprob]) -> Output:
        """Append the token, and whatever the grammar then forces, and report them."""
        submit = self.submit
        if submit.max_tokens:
            self.tokens.append(token_id)
            if self.matcher and token_id not in submit.stop_ids:
                self.matcher.consume([token_id])
                if self._skips_ahead:
                    self.tokens += self.matcher.take_forced(self.room)
        output = Output(submit.id, self.tokens[self._known :], logprobs or ())
        self._known = len(self.tokens)
        if output.token_ids and output.token_ids[-1] in submit.stop_ids:
            output.finish = "stop"
        elif not self.room:
            output.finish = "length"
        if not self._reported:
            self._reported = True
            output.prompt_logprobs = self.prompt_logprobs
            output.cached_tokens = min(self.cached_tokens or 0, len(submit.prompt_ids))
            output.queue_seconds = self.queue_seconds
        return output


@dataclass(frozen=True, slots=True, eq=False)
class Chunk:
    """The tokens of one sequence, from `start` to `end`, that a step computes."""

    sequence: Sequence
    start: int
    end: int
    scored: range
    """The positions in it whose logits score the prompt."""
    completes: bool
    """It reaches the sequence's last token, so the next one can be chosen."""
    draft: list[int] = field(default_factory=list)
    """Guesses of the tokens after that one. `end` counts them."""

    @classmethod
    def of(cls, sequence: Sequence, start: int, end: int) -> "Chunk":
        unscored = sequence.unscored
        scored = range(max(start, unscored.start), min(end, unscored.stop))
        return cls(sequence, start, end, scored, completes=end == len(sequence.tokens))

    def __len__(self) -> int:
        return self.end - self.start

    def with_draft(self, draft: list[int]) -> "Chunk":
        return replace(self, end=self.end + len(draft), draft=draft)

    @property
    def token_ids(self) -> list[int]:
        return self.sequence.tokens[self.start : self._draft_start] + self.draft

    @property
    def logit_positions(self) -> list[int]:
        choosing = range(self._draft_start - 1, self.end) if self.completes else ()
        return [*self.scored, *choosing]

    @property
    def accepted(self) -> int:
        """How many of the drafted tokens the sequence has so far gone on with."""
        pairs = zip(self.draft, self.sequence.tokens[self._draft_start :], strict=False)
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    @property
    def has_logits(self) -> bool:
        """Whether the step has computed the logits of the sequence's next token."""
        return self._draft_start + self.accepted == len(self.sequence.tokens)

    @property
    def _draft_start(self) -> int:
        return self.end - len(self.draft)
