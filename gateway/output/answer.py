"""Turns one answer's token ids into deltas: text, then stops, then reasoning and tool calls."""

from collections import deque
from itertools import islice

from corral.gateway.output.delta import Delta, ScoredToken
from corral.gateway.output.echo import Echo
from corral.gateway.output.options import OutputOptions
from corral.gateway.output.parsing import CallParser, ReasoningParser
from corral.gateway.output.text import Decoder, StopScanner
from corral.gateway.prompt.encoding import Prompt
from corral.model.tokenizer import Tokenizer
from corral.protocol.wire import Output


class AnswerReader:
    """Reads the outputs of one sequence. How its ids are split into outputs changes nothing."""

    def __init__(
        self,
        index: int,
        prompt: Prompt,
        echo: Echo | None,
        tokenizer: Tokenizer,
        options: OutputOptions,
    ) -> None:
        self._index = index
        self._prompt = prompt
        self._echo = echo
        self._tokenizer = tokenizer
        self._options = options
        self._stop_ids, self._min_tokens = options.stops.ids, options.min_tokens
        form = options.format
        # A constrained continuation is taken byte for byte, whatever the prompt ends in.
        self._literal = prompt.continued and form.constraint is not None and not echo
        self._decoder = Decoder(tokenizer, at_start=not self._literal)
        self._scanner = StopScanner(options.stops.strings) if options.stops.strings else None
        self._stop_string: str | None = None
        self._reasoning = (
            ReasoningParser(opened=form.thinking == "opened") if form.may_have_reasoning else None
        )
        self._calls = (use := form.tool_use) and CallParser(
            use.format, {tool.name for tool in use.tools.values()}, after_text=not form.constraint
        )
        self._has_begun = self._has_called = False
        self._held_tokens: deque[ScoredToken] = deque()
        """Tokens wait with their text, so that those of a stop string are never sent."""
        self._decoded_chars = self._released_chars = 0
        self.token_count = 0
        self.reasoning_tokens = 0
        """The tokens up to and including the one that closes the reasoning."""

    def feed(self, output: Output) -> Delta:
        """Return what this output adds to the answer."""
        delta = Delta(self._index)
        if not self._has_begun:
            self._begin(output, delta)
        for position, token_id in enumerate(output.token_ids):
            self.token_count += 1
            is_stop = token_id in self._stop_ids
            if output.logprobs:
                logprob = output.logprobs[position]
                self._held_tokens.append(
                    ScoredToken(token_id, self._decoded_chars, logprob, is_stop)
                )
            if not (is_stop or token_id in self._tokenizer.hidden_ids):
                self._add_text(self._decoder.feed(token_id), delta)
                if self._stop_string:
                    break
        if output.finish or self._stop_string:
            self._finish(output, delta)
        if self._held_tokens:
            self._release_tokens(delta)
        if self._calls:
            self._take_calls(self._calls, delta)
        return delta

    def _add_text(self, text: str, delta: Delta, *, final: bool = False) -> None:
        """Add decoded text to the delta, as far as no stop string can claim it."""
        self._decoded_chars += len(text)
        if self._scanner:
            text = self._scanner.feed(text, may_stop=self.token_count >= self._min_tokens)
            self._stop_string = self._scanner.match
            if final and not self._stop_string:
                text += self._scanner.flush()
        self._released_chars += len(text)
        if self._reasoning:
            text = self._take_reasoning(
                self._reasoning, text, delta, final or bool(self._stop_string)
            )
        delta.text += text

    def _take_reasoning(self, parser: ReasoningParser, text: str, delta: Delta, final: bool) -> str:
        """Move any reasoning in the text to the delta, and return the rest."""
        had_ended = parser.has_ended
        reasoning, text = parser.feed(text, final=final)
        delta.reasoning += reasoning
        if parser.has_begun and not had_ended:
            self.reasoning_tokens = self.token_count
        if parser.is_done:
            self._reasoning = None
        return text

    def _release_tokens(self, delta: Delta) -> None:
        held, takes_all = self._held_tokens, delta.finish and not delta.stop_string
        while held and (takes_all or held[0].offset < self._released_chars):
            delta.tokens.append(held.popleft())

    def _finish(self, output: Output, delta: Delta) -> None:
        """Release what was held back, and say why the answer ends."""
        if not self._stop_string:
            self._add_text(self._decoder.flush(), delta, final=True)
        if self._stop_string:
            delta.finish = "length" if self._options.format.must_be_whole else "stop"
            delta.stop_string = self._stop_string
        else:
            delta.finish = "stop" if output.finish == "stop" else "length"

    def _take_calls(self, parser: CallParser, delta: Delta) -> None:
        delta.text, delta.calls = parser.feed(delta.text, final=bool(delta.finish))
        self._has_called |= bool(delta.calls)
        if self._has_called and delta.finish == "stop":
            delta.finish = "tool_calls"

    def _begin(self, output: Output, delta: Delta) -> None:
        self._has_begun = True
        if echo := self._echo:
            delta.text, self._decoder = echo.text, echo.decoder()
            self._decoded_chars = self._released_chars = len(echo.text)
            if self._options.with_logprobs:
                delta.tokens = echo.scored(output.prompt_logprobs)
        elif self._prompt.continued and not self._literal:
            # The prompt's end decides whether a leading space counts, and may be half a character.
            visible = (
                t for t in reversed(self._prompt.ids) if t not in self._tokenizer.special_ids
            )
            for token_id in reversed(list(islice(visible, 4))):
                self._decoder.feed(token_id)
