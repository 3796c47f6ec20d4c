"""Puts the reasoning, text and tool calls of a chat's reply into deltas."""

import hashlib
import secrets
from collections import deque
from collections.abc import Iterator

from corral.gateway.constraints.outline import ChatTurn
from corral.gateway.output.delta import Delta, ScoredToken
from corral.gateway.output.options import OutputOptions
from corral.gateway.prompt.conversation import ToolCall
from corral.model.replies.parser import Expectation, Piece, ReplyParser


class ReplyReader:
    """Reads the text of one reply, and bounds its reasoning."""

    def __init__(self, turn: ChatTurn, options: OutputOptions) -> None:
        form = self._form = options.format
        self._syntax = turn.syntax
        self._call_seed = options.call_seed
        tools = form.tool_use.tools.values() if form.tool_use else ()
        self._tools = {name: tool for tool in tools for name in tool.names}
        expected = Expectation(
            start=turn.start,
            # In a grammar with no place for reasoning, its opener is data.
            may_reason=turn.has_room_for_reasoning or not form.is_constrained,
            is_constrained=form.is_constrained,
            tools={name: tool.parameters for name, tool in self._tools.items()},
            # A call that a stop string cuts is text, so it cannot be sent before it is whole.
            streams_calls=not options.stops.strings,
            has_grammar=form.is_constrained or bool(form.tool_use and form.tool_use.needs_grammar),
        )
        self.parser = ReplyParser(turn.syntax, expected)
        self._tokens_in_reasoning = 0
        self._call: ToolCall | None = None
        self._call_count = 0
        self._has_text = False
        self._late = Delta(0)
        self._scored: deque[tuple[ScoredToken, int]] = deque()

    @property
    def is_over_budget(self) -> bool:
        budget, spent = self._form.reasoning_budget, self._tokens_in_reasoning
        return budget is not None and self.parser.in_reasoning and spent >= budget

    def end_of_reasoning(self) -> str:
        """Return the text that closes the reasoning now, and opens the answer if that must come."""
        replies, symbols = self._syntax.form, self._syntax.symbols
        closer = symbols.encode(replies.reasoning.closer)
        # The model may have begun the closer itself.
        missing = symbols.spell(closer.removeprefix(self.parser.held))
        return missing if self._form.tool_use else missing + replies.texts[0].opener

    def symbol(self, token_id: int) -> str:
        """Return what stands for a hidden token: nothing, unless it is a marker or in a value."""
        symbols = self._syntax.symbols
        return (symbols.of_tokens if self.parser.in_call else symbols.of_markers).get(token_id, "")

    def note_score(self, token: ScoredToken, end: int) -> None:
        """Keep a token that is about to be fed, up to `end`. It is reported if it spells text."""
        # A token with only the start of a character belongs to that character.
        self._scored.append((token, max(end, token.offset + 1)))

    def feed(self, text: str, delta: Delta) -> bool:
        """Add the text of one token to the delta. Return whether the token is reasoning."""
        was_reasoning = self.parser.in_reasoning
        self._add(self.parser.feed(text), delta)
        self._tokens_in_reasoning += was_reasoning
        return was_reasoning or self.parser.in_reasoning

    def finish(self, text: str, delta: Delta, *, cut: bool) -> None:
        """Add the last text and all that was held back, and correct the delta's finish."""
        self._add(self.parser.feed(text) + self.parser.end(cut=cut), delta)
        delta.late = self._late or None
        if self.parser.has_broken_call:
            is_guided = self._form.tool_use is None or self._form.tool_use.needs_grammar
            delta.is_models_slip = delta.finish == "stop" and not is_guided
            delta.finish = "length"
        elif self._call and delta.finish == "stop":
            delta.finish = "tool_calls"

    def _add(self, pieces: list[Piece], delta: Delta) -> None:
        for piece in pieces:
            kind, text = piece.kind, piece.text
            if kind == "text":
                self._has_text |= bool(text)
                target = self._late if self._call else delta
                target.text += text
                if self._scored:
                    target.tokens += self._tokens_of(piece)
            elif kind == "reasoning":
                (self._late if self._call or self._has_text else delta).reasoning += text
            elif kind == "call":
                name = self._tools[text].name
                self._call = ToolCall(self._new_id(name), name, "")
            elif call := self._call:
                delta.add_call(ToolCall(call.id, call.name, text))

    def _tokens_of(self, piece: Piece) -> Iterator[ScoredToken]:
        """Take the tokens that spell any of a piece of text, and drop those before it."""
        while self._scored and self._scored[0][0].offset < piece.end:
            token, end = self._scored.popleft()
            if end > piece.start:
                yield token

    def _new_id(self, name: str) -> str:
        index, self._call_count = self._form.earlier_calls + self._call_count, self._call_count + 1
        seed = f"{self._call_seed or secrets.token_hex(12)} {index}"
        new_id = f"call_{hashlib.sha256(seed.encode()).hexdigest()[:24]}"
        # Kimi finds a result by the id that it wrote, and its template shows the client's.
        return self._syntax.form.calls[0].own_id(name, index) or new_id
