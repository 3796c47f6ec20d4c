"""Gathers the deltas and the usage of all of a request's answers."""

from dataclasses import dataclass

from corral.gateway.output.answer import AnswerReader
from corral.gateway.output.delta import Delta
from corral.gateway.output.echo import Echo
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
    """Counted when an answer ends."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class OutputStream:
    """Turns workers' outputs into deltas, for streamed and unstreamed replies alike.

    Sequences are numbered with the `n` answers to the first prompt first.
    """

    def __init__(
        self, prompts: list[Prompt], n: int, tokenizer: Tokenizer, options: OutputOptions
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
        self.usage = Usage(sum(len(prompt.ids) for prompt in prompts))
        self.unfinished = len(prompts) * n

    def feed(self, index: int, output: Output) -> bool:
        """Read a sequence's next output. Return whether its answer has ended."""
        reader = self._readers.get(index) or self._start_reader(index, output)
        counted = reader.token_count
        delta = reader.feed(output)
        self.usage.completion_tokens += reader.token_count - counted
        if index in self._deltas:
            self._deltas[index].extend(delta)
        elif delta:
            self._deltas[index] = delta
        if delta.finish:
            self.usage.reasoning_tokens += reader.reasoning_tokens
            self.unfinished -= 1
            del self._readers[index]
        return delta.finish is not None

    def take(self) -> list[Delta]:
        """Return what is new since the last call, as at most one delta for each answer."""
        deltas = [*self._deltas.values()]
        self._deltas.clear()
        return deltas

    def _start_reader(self, index: int, first: Output) -> AnswerReader:
        prompt, choice = divmod(index, self._n)
        if choice == 0:
            self.usage.cached_tokens += first.cached_tokens
        reader = AnswerReader(
            index, self._prompts[prompt], self._echoes[prompt], self._tokenizer, self._options
        )
        self._readers[index] = reader
        return reader
