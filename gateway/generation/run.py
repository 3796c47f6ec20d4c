"""A generation in progress: the one stream of events behind streamed and unstreamed replies."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from corral.gateway.fleet.dispatch import Dispatch, Relay
from corral.gateway.generation.request import Generation
from corral.gateway.output.answer import Answer, Delta
from corral.protocol.wire import Output


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    """Of the answers that have ended."""


class Run:
    def __init__(
        self,
        generation: Generation,
        dispatch: Dispatch,
        usage: Usage,
        first: list[tuple[int, Output]],
    ) -> None:
        self.generation = generation
        self.usage = usage
        self._dispatch = dispatch
        self._first = first
        self._answers: dict[int, Answer] = {}
        self.unfinished = len(generation.prompts) * generation.n

    async def deltas(self, relay: Relay | None = None) -> AsyncIterator[list[Delta]]:
        """What is new, with at most one delta for each answer: the cost is per event.

        A `relay` must `read` the outputs that it takes.
        """
        news = self._first
        while news:
            merged: dict[int, Delta] = {}
            for index, output in news:
                if index not in merged:
                    merged[index] = self.read(index, output)
                elif not merged[index].finish:
                    merged[index].absorb(self.read(index, output))
            yield [delta for delta in merged.values() if delta]
            news = await self._dispatch.receive(relay)

    async def whole(self) -> list[Delta]:
        """Each answer's deltas, folded into one."""
        answers = [Delta(index) for index in range(self.unfinished)]

        def fold(index: int, output: Output) -> bool:
            answers[index].absorb(self.read(index, output))
            return True

        async for deltas in self.deltas(fold):
            for delta in deltas:
                answers[delta.index].absorb(delta)
        return answers

    def read_plain(self, index: int, output: Output) -> str | None:
        """A quicker `read` of an output that ends nothing. None if it takes the real one."""
        if (answer := self._answers.get(index)) and answer.is_plain:
            self.usage.completion_tokens += len(output.token_ids)
            return answer.feed_plain(output.token_ids)
        return None

    def read(self, index: int, output: Output) -> Delta:
        if (answer := self._answers.get(index)) is None:
            prompt, choice = divmod(index, self.generation.n)
            answer = self._answers[index] = Answer(
                index, self.generation, self.generation.prompts[prompt]
            )
            if choice == 0:
                self.usage.cached_tokens += output.cached_tokens
        counted = answer.token_count
        delta = answer.feed(output)
        self.usage.completion_tokens += answer.token_count - counted
        if delta.finish:
            self.usage.reasoning_tokens += answer.reasoning_tokens
            self.unfinished -= 1
            del self._answers[index]
            self._dispatch.cancel(index)
        return delta
