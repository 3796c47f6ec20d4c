"""Turns one answer's token ids into deltas: text, then stops, then reasoning and tool calls."""

import copy
import itertools
from collections import deque
from collections.abc import Sequence
from itertools import islice

from corral.gateway.interruption import Interruption
from corral.gateway.output.delta import Delta, ScoredToken
from corral.gateway.output.options import OutputOptions
from corral.gateway.output.reply import ReplyReader
from corral.gateway.output.text import Decoder, StopScanner
from corral.gateway.prompt.encoding import Prompt
from corral.model.tokenizer import Tokenizer
from corral.protocol.wire import Logprob, Output


class Echo:
    """A prompt's text, and where each token starts in it. A long one is slow to make."""

    def __init__(self, prompt: Prompt, tokenizer: Tokenizer, *, with_logprobs: bool) -> None:
        bos = tokenizer.bos_ids
        spelt_bos = "".join(map(tokenizer.piece, bos))
        added = len(bos) if prompt.text is not None and not prompt.text.startswith(spelt_bos) else 0
        self._ids, self._decoder = prompt.ids, Decoder(tokenizer)
        pieces = [""] * added + [self._decoder.feed(token_id) for token_id in prompt.ids[added:]]
        self.text = "".join(pieces) if prompt.text is None else prompt.text
        starts = itertools.accumulate(map(len, pieces[:-1]), initial=0)
        self._offsets = [min(start, len(self.text)) for start in starts] if with_logprobs else []

    def decoder(self) -> Decoder:
        """Return a new decoder that has read the prompt."""
        return copy.copy(self._decoder)

    def scored(self, logprobs: Sequence[Logprob]) -> list[ScoredToken]:
        """Return the prompt's tokens, given the log-probabilities of all but the first."""
        scores = zip(self._ids, self._offsets, [None, *logprobs], strict=True)
        return list(itertools.starmap(ScoredToken, scores))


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
        self._scores_text_alone = options.with_logprobs and options.logprobs_of_text_alone
        form = options.format
        # A constrained continuation is taken byte for byte, whatever the prompt ends in.
        self._literal = prompt.continued and form.constraint is not None and not echo
        self._decoder = Decoder(tokenizer, at_start=not self._literal)
        self._scanner = StopScanner(options.stops.strings) if options.stops.strings else None
        self._stop_string: str | None = None
        self._reply = ReplyReader(form.turn, options) if form.turn else None
        """None outside chat, and once the rest of the answer can only be text."""
        self._has_begun = False
        self._is_closing = False
        """Whether the output that is being read is our own end of the reasoning."""
        self._held_tokens: deque[ScoredToken] = deque()
        """Tokens wait with their text, so that those of a stop string are never sent."""
        self._decoded_chars = self._released_chars = 0
        self.token_count = 0
        self.reasoning_tokens = 0
        """The tokens up to and including the one that closes the reasoning."""
        self.interruption: Interruption | None = None
        """Set by an output that takes the reasoning past its budget. The next must be its ids."""

    def feed(self, output: Output) -> Delta:
        """Return what this output adds to the answer."""
        delta = Delta(self._index)
        if not self._has_begun:
            self._begin(output, delta)
        self._is_closing, self.interruption = self.interruption is not None, None
        reply = self._reply
        for position, token_id in enumerate(output.token_ids):
            # Not inside a character, which a grammar would have to see finished.
            if (
                reply
                and reply.is_over_budget
                and not (self._is_closing or self._decoder.is_in_character)
            ):
                ids = self._tokenizer.encode_continuation(reply.end_of_reasoning())
                self.interruption = Interruption(len(output.token_ids) - position, ids)
                break
            self.token_count += 1
            is_stop = token_id in self._stop_ids
            is_hidden = token_id in self._tokenizer.hidden_ids
            if output.logprobs and not (self._scores_text_alone and (is_stop or is_hidden)):
                logprob = output.logprobs[position]
                self._held_tokens.append(
                    ScoredToken(token_id, self._decoded_chars, logprob, is_stop)
                )
            if is_stop:
                continue
            if not is_hidden:
                text = self._released(self._decoder.feed(token_id))
                if self._scores_text_alone and reply and self._held_tokens:
                    reply.note_score(self._held_tokens.pop(), self._decoded_chars)
            elif reply:
                symbol = reply.symbol(token_id)
                text = self._released(symbol and self._decoder.flush() + symbol)
            else:
                continue
            if not reply:
                delta.text += text
            elif reply.feed(text, delta):
                self.reasoning_tokens = self.token_count
            if self._stop_string:
                break
        if self._stop_string or (output.finish and not self.interruption):
            self._finish(output, delta)
        elif reply and reply.parser.is_done and not (self._scanner or self._scores_text_alone):
            self._reply = None
        if self._held_tokens:
            self._release_tokens(delta)
        return delta

    def _released(self, text: str, *, final: bool = False) -> str:
        """Return as much of the decoded text as no stop string can claim."""
        self._decoded_chars += len(text)
        if self._scanner:
            in_marker = self._is_closing or (self._reply and self._reply.parser.in_marker)
            may_stop = self.token_count >= self._min_tokens and not in_marker
            text = self._scanner.feed(text, may_stop=may_stop)
            self._stop_string = self._scanner.match
            if final and not self._stop_string:
                text += self._scanner.flush()
        self._released_chars += len(text)
        return text

    def _release_tokens(self, delta: Delta) -> None:
        held, takes_all = self._held_tokens, delta.finish and not delta.stop_string
        while held and (takes_all or held[0].offset < self._released_chars):
            delta.tokens.append(held.popleft())

    def _finish(self, output: Output, delta: Delta) -> None:
        """Release what was held back, and say why the answer ends."""
        text = "" if self._stop_string else self._released(self._decoder.flush(), final=True)
        if self._stop_string:
            delta.finish = "length" if self._options.format.must_be_whole else "stop"
            delta.stop_string = self._stop_string
        else:
            delta.finish = "stop" if output.finish == "stop" else "length"
        if self._reply:
            cut = bool(self._stop_string) or output.finish != "stop"
            self._reply.finish(text, delta, cut=cut)
        else:
            delta.text += text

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
