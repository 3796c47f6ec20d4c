"""A sequence that is being generated, and the part of it that one step computes."""

import functools
import time
from array import array
from dataclasses import dataclass, field

from corral.protocol.wire import Logprob, Output, Submit
from corral.workers.engines.hf.scheduling.drafting import PromptLookup
from corral.workers.engines.hf.vision.prompt import PromptImages
from corral.workers.sampling.grammar import Matcher
from corral.workers.sampling.history import TokenHistory


class Sequence(TokenHistory["array[int]"]):
    """A sequence in the HF engine: its tokens, its cache blocks and what it has reported."""

    def __init__(
        self, submit: Submit, matcher: Matcher | None = None, images: PromptImages | None = None
    ) -> None:
        # Arrays, because each step copies the blocks, and for a penalty the tokens too.
        super().__init__(submit, array("q", submit.prompt_ids + submit.resume_ids))
        self.blocks = array("q")
        self.matcher = matcher
        self.images = images or PromptImages()
        self.computed = 0
        """How many of the tokens the KV cache holds, counting the steps in progress.

        A chunk with a draft counts only once it has been checked.
        """
        self.pending_choice: int | None = None
        """While the device chooses its next token: where that is among the step's choices."""
        self.has_ended = False
        self.block_keys: list[bytes] = []
        self.published = 0
        """How many of the blocks have been offered for reuse."""
        self.slot = 0
        """Where a hybrid model's states are, while the sequence runs."""
        self.snapshot_places: list[int] = []
        """The places in the prompt at which its states are to be saved."""
        self.latest_snapshot = b""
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
            self.tokens.extend(matcher.take_forced(self.room - 1))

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
    def pending(self) -> int:
        """How many tokens the device is still choosing for it: one or none."""
        return 0 if self.pending_choice is None else 1

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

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
                    self.tokens.extend(self.matcher.take_forced(self.room))
        output = Output(submit.id, self.tokens[self._known :].tolist(), logprobs or ())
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


@dataclass(slots=True, eq=False)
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
        scored = sequence.unscored
        if scored:
            scored = range(max(start, scored.start), min(end, scored.stop))
        return cls(sequence, start, end, scored, completes=end == sequence.length)

    def __len__(self) -> int:
        return self.end - self.start

    def add_draft(self, draft: list[int]) -> None:
        self.draft = draft
        self.end += len(draft)

    @property
    def draft_start(self) -> int:
        return self.end - len(self.draft)

    @property
    def token_ids(self) -> "array[int]":
        """Its tokens, with 0 for one that is pending."""
        token_ids = self.sequence.tokens[self.start : self.draft_start] or array("q", [0])
        token_ids.extend(self.draft)
        return token_ids

    @property
    def logit_positions(self) -> list[int]:
        choosing = range(self.draft_start - 1, self.end) if self.completes else ()
        return [*self.scored, *choosing]

    @property
    def accepted(self) -> int:
        """How many of the drafted tokens the sequence has so far gone on with."""
        if not self.draft:
            return 0
        count = 0
        for guess, token in zip(self.draft, self.sequence.tokens[self.draft_start :], strict=False):
            if guess != token:
                break
            count += 1
        return count

    @property
    def has_logits(self) -> bool:
        """Whether the step has computed the logits of the sequence's next token."""
        return self.completes and self.draft_start + self.accepted == len(self.sequence.tokens)
