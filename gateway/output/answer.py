"""One answer's token ids, turned into the deltas that every dialect is written from."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from msgspec import Struct

from corral.gateway.generation.request import Generation, Prompt
from corral.gateway.output.parsing import CallParser, ReasoningParser
from corral.gateway.output.text import Decoder, StopScanner
from corral.gateway.prompt.conversation import ToolCall
from corral.protocol.wire import Logprob, Output


@dataclass(frozen=True, slots=True)
class ScoredToken:
    id: int
    offset: int
    """Where in the answer's text it starts."""
    logprob: Logprob | None
    """None for a prompt's first token, which nothing predicts."""
    is_stop: bool = False


class Delta(Struct, gc=False):
    index: int
    text: str = ""
    tokens: list[ScoredToken] = []
    """Only if log-probabilities were asked for."""
    reasoning: str = ""
    calls: list[ToolCall] = []
    finish: Literal["stop", "length", "tool_calls"] | None = None
    stop_string: str | None = None

    def __bool__(self) -> bool:
        return bool(self.text or self.tokens or self.reasoning or self.calls or self.finish)

    def absorb(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.reasoning += later.reasoning
        self.calls += later.calls
        self.finish, self.stop_string = later.finish, later.stop_string


class Answer:
    def __init__(self, index: int, generation: Generation, prompt: Prompt) -> None:
        self._index = index
        self._generation = generation
        self._prompt = prompt
        self._tokenizer = generation.pool.model.tokenizer
        reading = generation.reading
        # A constrained continuation is taken byte for byte, whatever the prompt ends in.
        self._literal = prompt.continued and reading.constraint is not None and not generation.echo
        self._decoder = Decoder(self._tokenizer, at_start=not self._literal)
        self._thoughts = (
            ReasoningParser(opened=reading.thinking == "opened")
            if reading.may_have_reasoning
            else None
        )
        self._calls = (use := reading.tool_use) and CallParser(
            use.format,
            {tool.name for tool in use.tools.values()},
            after_text=not reading.constraint,
        )
        self._has_called = False
        self._scanner = StopScanner(generation.stop_strings)
        self._unsent: deque[ScoredToken] = deque()
        """Tokens wait with their text, so that those of a stop string are never sent."""
        self._decoded = self._sent = 0
        self._begun = False
        self.is_plain = False
        """Its text has begun, and from here to its last output nothing has to look at it."""
        self.token_count = 0
        self.reasoning_tokens = 0
        """Up to and with the token that closes the reasoning."""

    def feed(self, output: Output) -> Delta:
        if self.is_plain and not output.finish:
            return Delta(self._index, self.feed_plain(output.token_ids))
        delta = self._interpret(output)
        self.is_plain = bool(delta.text) and not (
            self._thoughts
            or self._calls
            or self._generation.stop_strings
            or self._generation.logprobs is not None
        )
        return delta

    def feed_plain(self, token_ids: list[int]) -> str:
        self.token_count += len(token_ids)
        text = ""
        for token_id in token_ids:
            if token_id not in self._tokenizer.hidden_ids:
                text += self._decoder.feed(token_id)
        return text

    def _interpret(self, output: Output) -> Delta:
        delta = Delta(self._index)
        if not self._begun:
            self._begun = True
            self._begin(output, delta)
        logprobs = iter(output.logprobs)
        for token_id in output.token_ids:
            self.token_count += 1
            is_stop = token_id in self._generation.stop_ids
            if logprob := next(logprobs, None):
                self._unsent.append(ScoredToken(token_id, self._decoded, logprob, is_stop))
            if not is_stop and token_id not in self._tokenizer.hidden_ids:
                self._add(self._scan(self._decoder.feed(token_id)), delta)
            if self._scanner.match:
                break
        if output.finish and not self._scanner.match:
            self._add(self._scan(self._decoder.flush()) + self._scanner.flush(), delta)
        if self._scanner.match:
            delta.finish = "length" if self._generation.reading.spoilt_by_a_cut else "stop"
            delta.stop_string = self._scanner.match
        elif output.finish in ("stop", "length"):
            delta.finish = output.finish

        all_sent = output.finish and not self._scanner.match
        while self._unsent and (all_sent or self._unsent[0].offset < self._sent):
            delta.tokens.append(self._unsent.popleft())
        if delta.finish:
            self._add("", delta)
        if self._calls:
            delta.text, delta.calls = self._calls.feed(delta.text, final=bool(delta.finish))
            self._has_called |= bool(delta.calls)
            if self._has_called and delta.finish == "stop":
                delta.finish = "tool_calls"
        return delta

    def _add(self, text: str, delta: Delta) -> None:
        self._sent += len(text)
        if thoughts := self._thoughts:
            had_ended = thoughts.has_ended
            reasoning, text = thoughts.feed(text, final=bool(delta.finish))
            delta.reasoning += reasoning
            if thoughts.has_begun and not had_ended:
                self.reasoning_tokens = self.token_count
            if thoughts.is_spent:
                self._thoughts = None
        delta.text += text

    def _scan(self, text: str) -> str:
        self._decoded += len(text)
        return self._scanner.feed(
            text, may_stop=self.token_count >= self._generation.sampling.min_tokens
        )

    def _begin(self, output: Output, delta: Delta) -> None:
        if self._generation.echo:
            self._echo(output.prompt_logprobs, delta)
        elif self._prompt.continued and not self._literal:
            # The prompt's end decides whether a leading space counts, and may be half a character.
            visible = (
                t for t in reversed(self._prompt.ids) if t not in self._tokenizer.special_ids
            )
            for token_id in reversed(list(islice(visible, 4))):
                self._decoder.feed(token_id)

    def _echo(self, logprobs: Sequence[Logprob], delta: Delta) -> None:
        prompt, bos = self._prompt, self._tokenizer.bos_ids
        spelt_bos = "".join(self._tokenizer.pieces(bos))
        added = len(bos) if prompt.text is not None and not prompt.text.startswith(spelt_bos) else 0
        pieces = [""] * added + [self._decoder.feed(token_id) for token_id in prompt.ids[added:]]
        delta.text = "".join(pieces) if prompt.text is None else prompt.text
        self._decoded = self._sent = len(delta.text)
        if self._generation.logprobs is not None:
            offset = 0
            for token_id, piece, logprob in zip(prompt.ids, pieces, [None, *logprobs], strict=True):
                delta.tokens.append(ScoredToken(token_id, min(offset, self._decoded), logprob))
                offset += len(piece)
