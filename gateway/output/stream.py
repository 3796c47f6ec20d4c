"""Gathers the deltas and the usage of all of a request's answers."""

from dataclasses import dataclass

from corral.gateway.interruption import Interruption
from corral.gateway.output.answer import AnswerReader, Echo
from corral.gateway.output.delta import Delta
from corral.gateway.output.options import OutputOptions
from corral.gateway.prompt.encoding import Prompt
from corral.model.tokenizer import Tokenizer
from corral.protocol.wire import Output


@dataclass(slots=True)
class Usage:
    """The tokens that a request has used so far."""

    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def add(self, other: "Usage") -> None:
        self.prompt_tokens += other.prompt_tokens
        self.completion_tokens += other.completion_tokens
        self.cached_tokens += other.cached_tokens
        self.reasoning_tokens += other.reasoning_tokens


@dataclass(slots=True)
class UncheckedAnswer:
    """What is kept of an answer that must be checked before it may finish."""

    values: Delta
    """The text and the calls of the latest attempt, without any echo."""
    attempts: int = 1
    tokens: int = 0
    """Those of all attempts."""
    is_sent: bool = False
    """Whether any of it has been taken, after which it cannot be generated again."""


class OutputStream:
    """Turns workers' outputs into deltas, for streamed and unstreamed replies alike.

    Sequences are numbered with the `n` answers to the first prompt first.

    With `needs_check`, an answer that ends whole waits in `unchecked`, and gives no further delta
    until it is accepted. One that is discarded instead begins again with its next output.
    """

    def __init__(
        self,
        prompts: list[Prompt],
        n: int,
        tokenizer: Tokenizer,
        options: OutputOptions,
        *,
        needs_check: bool = False,
    ) -> None:
        self._prompts = prompts
        self._echoes = [
            Echo(prompt, tokenizer, with_logprobs=options.with_logprobs) if options.echo else None
            for prompt in prompts
        ]
        self._n = n
        self._tokenizer = tokenizer
        self._options = options
        self._readers: dict[int, AnswerReader] = {}
        self._deltas: dict[int, Delta] = {}
        self._needs_check = needs_check
        self._drafts: dict[int, UncheckedAnswer] = {}
        self._held: dict[int, Delta] = {}
        self.usage = Usage(sum(len(prompt.ids) for prompt in prompts))
        self.unfinished = len(prompts) * n
        self.finishes: dict[str, None] = {}
        """The reasons for which answers have ended."""

    def feed(self, index: int, output: Output) -> bool | Interruption:
        """Read a sequence's next output. Return whether its answer has ended, or how it goes on."""
        is_first = index not in self._readers
        reader = self._start_reader(index, output) if is_first else self._readers[index]
        counted, reasoned = reader.token_count, reader.reasoning_tokens
        delta = reader.feed(output)
        self.usage.completion_tokens += reader.token_count - counted
        self.usage.reasoning_tokens += reader.reasoning_tokens - reasoned
        if self._needs_check:
            self._add_to_draft(delta, reader.token_count - counted, is_first)
        if index in self._deltas:
            self._deltas[index].extend(delta)
        elif delta:
            self._deltas[index] = delta
        if delta.finish:
            self.finishes[delta.finish] = None
            del self._readers[index]
            if self._needs_check and delta.finish != "length":
                self._held[index] = self._deltas.pop(index)
            else:
                self.unfinished -= 1
        return reader.interruption or delta.finish is not None

    def take(self) -> list[Delta]:
        """Return what is new since the last call, as at most one delta for each answer."""
        deltas = [*self._deltas.values()]
        self._deltas.clear()
        if self._needs_check:
            for delta in deltas:
                self._drafts[delta.index].is_sent = True
        return deltas

    def unchecked(self) -> list[UncheckedAnswer]:
        """Return the answers that have ended and wait for their check."""
        return [self._drafts[index] for index in self._held]

    def accept(self, index: int) -> None:
        """Let an unchecked answer finish."""
        self._deltas[index] = self._held.pop(index)
        self.unfinished -= 1

    def discard(self, index: int) -> None:
        """Forget an unchecked answer of which nothing is sent. Its tokens stay in the usage."""
        del self._held[index]
        draft = self._drafts[index]
        draft.values = Delta(index)
        draft.attempts += 1

    def _add_to_draft(self, delta: Delta, tokens: int, is_first: bool) -> None:
        draft = self._drafts.setdefault(delta.index, UncheckedAnswer(Delta(delta.index)))
        echo = self._echoes[delta.index // self._n]
        draft.values.text += delta.text.removeprefix(echo.text) if echo and is_first else delta.text
        for call in delta.calls:
            draft.values.add_call(call)
        draft.tokens += tokens

    def _start_reader(self, index: int, first: Output) -> AnswerReader:
        prompt, choice = divmod(index, self._n)
        if choice == 0 and index not in self._drafts:
            self.usage.cached_tokens += first.cached_tokens
        reader = AnswerReader(
            index, self._prompts[prompt], self._echoes[prompt], self._tokenizer, self._options
        )
        self._readers[index] = reader
        return reader
