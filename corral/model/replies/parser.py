"""Splits a reply into reasoning, text and tool calls, with the same result for any split."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import regex
from msgspec import Struct

from corral.model.replies.calls import Call, CallReader, Schemas
from corral.model.replies.formats import ReplyFormat
from corral.model.replies.patterns import END, LAYOUT, Patterns, any_of, optional, trailing_space
from corral.model.replies.scanner import Malformed, Pattern, Reading, Scanner
from corral.model.replies.symbols import STOPPED, Symbols, without_symbols
from corral.model.tokenizer import Tokenizer

Start = Literal["turn", "reasoning", "answer", "text"]
"""Where a prompt leaves off: before all, in the reasoning, after it, or in the answer's text."""

Kind = Literal["reasoning", "text", "call", "arguments"]

_NOTHING = Pattern("(*FAIL)")
_LINE_BREAKS = Pattern(r"\n{0,2}")
_CHARACTER = Pattern(f"{LAYOUT}(?!{END}).?")
_END = Pattern(END)
_TURN_END = Pattern(LAYOUT + STOPPED)
# What turns out to be no call is read again, as it may hold one. A reply with many openers that
# all run on to its end would take quadratic time, so it is read at most about this often.
_MOST_READINGS, _FREE_CHARACTERS = 4, 10_000


class Piece(Struct, gc=False):
    """The next part of a reply. A `call` has the function's name, and its `arguments` follow."""

    kind: Kind
    text: str
    start: int = 0
    end: int = 0
    """Where a `text` stands in all that was fed. A `call` has only its start."""


class Syntax:
    """A format made ready for one tokenizer. All replies of a model share it."""

    def __init__(self, form: ReplyFormat, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        self.form = form
        self.symbols = Symbols(tokenizer, form.literals(), stop_ids)
        patterns, reasoning = Patterns(self.symbols), form.reasoning
        self.calls = [CallReader(calls, patterns) for calls in form.calls]
        self.reasoning_opener = Pattern(patterns.after_layout(reasoning.opener))
        self.before_reasoning = Pattern(optional(trailing_space(reasoning.opener)))
        self.reasoning_closer = Pattern(patterns.closer(reasoning.closer))
        heads = any_of(each.first_head.source for each in self.calls if each.form.opener.strip())
        self.closer_or_call = Pattern(f"{patterns.closer(reasoning.closer)}|(?P<call>(?={heads}))")
        self.after_reasoning = Pattern(optional(trailing_space(reasoning.closer)))
        self.gap_when_off = Pattern(optional(reasoning.gap_when_off))

        openers = [LAYOUT + patterns.opener(text.opener) for text in form.texts if text.opener]
        self.text_opener = Pattern(any_of(openers))
        call_openers = (patterns.after_layout(calls.opener) for calls in form.calls)
        next_part = any_of([*openers, patterns.after_layout(reasoning.opener), *call_openers])
        closers = [
            f"{patterns.closer(closer)}(?={next_part})|{patterns.beginning(closer)}{LAYOUT}(?={END})"
            for closer in (text.closer for text in form.texts)
            if closer.strip()
        ]
        self.has_text_closer = bool(closers)
        self.value_end = Pattern(any_of(closers))
        # Some templates end each text with a line break, which under a constraint is the value's.
        if (layout := form.texts[0].closer).isspace():
            closers.append(f"{regex.escape(layout)}(?={STOPPED})")
        self.text_end = Pattern(any_of(closers)) if closers else None
        in_text = any_of(patterns.after_layout(c.opener) for c in form.calls if c.follows_text)
        self.call_or_text_end = Pattern(f"(?P<call>(?={in_text}))|{any_of(closers)}")

    def start_after(self, prompt_end: str) -> Start:
        """Return where a prompt that opens a turn leaves off, given its last text."""
        end, reasoning = prompt_end.rstrip(), self.form.reasoning
        if end.endswith(reasoning.opener.strip()):
            return "reasoning"
        if any(text.opener and end.endswith(text.opener.strip()) for text in self.form.texts):
            return "text"
        is_closed = end.endswith(reasoning.closer.strip()) and not reasoning.closer_starts_turns
        return "answer" if is_closed else "turn"


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """What one request says about the form of its replies."""

    start: Start = "turn"
    may_reason: bool = True
    """Whether the reasoning's opener counts at the start of the reply."""
    is_constrained: bool = False
    """The text is under a constraint, so a marker in it is data, and its whitespace counts."""
    tools: Schemas = field(default_factory=dict)
    streams_calls: bool = True
    has_grammar: bool = False
    """A grammar guides the calls, and so vouches for none inside the reasoning."""


class ReplyParser:
    """Reads one reply. What only looked like a call is delivered as text.

    The reply is given as text in which hidden tokens stand as their symbols.
    """

    def __init__(self, syntax: Syntax, expected: Expectation) -> None:
        self._syntax = syntax
        self._expected = expected
        self._scanner = Scanner()
        self._pieces: list[Piece] = []
        self._readers = syntax.calls if expected.tools else []
        self.in_reasoning = self.in_call = False
        self.has_broken_call = False
        """Whether a call has begun, and its arguments have not become a whole object."""
        self.is_done = False
        """Whether the reply has had no call, and all further text would pass through unchanged."""
        self._has_called = self._has_answered = False
        self._read_in_vain = 0
        self._no_calls_before = 0
        self._reading = self._reply()
        next(self._reading)

    @property
    def held(self) -> str:
        """The text that may be the start of a marker."""
        return self._scanner.unread

    @property
    def in_marker(self) -> bool:
        """Whether the reply is inside a marker that has begun with a hidden token."""
        held = self.held.lstrip()
        return not self.in_call and without_symbols(held[:1]) != held[:1]

    def feed(self, text: str) -> list[Piece]:
        """Return the pieces that the text adds."""
        self._scanner.feed(text)
        return self._resume()

    def end(self, *, cut: bool) -> list[Piece]:
        """Return the pieces that were held back. `cut` is whether a limit ended the reply."""
        # Half of a header, such as a channel's name, is neither reasoning nor text.
        is_header = self._syntax.form.texts[0].opener and self.in_marker
        self._scanner.end(cut=cut, drop_unread=bool(is_header))
        return self._resume()

    def _resume(self) -> list[Piece]:
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _reply(self) -> Reading[None]:
        syntax, scanner, expected = self._syntax, self._scanner, self._expected
        may_reason = expected.may_reason
        if expected.start == "reasoning":
            yield from self._reasoning()
            may_reason = syntax.has_text_closer
        elif expected.start == "answer":
            yield from scanner.take(syntax.gap_when_off)
        while not (yield from scanner.peek(_END)):
            if may_reason and (yield from scanner.take(syntax.reasoning_opener)):
                yield from self._reasoning()
            elif not (yield from self._calls(self._readers)):
                yield from scanner.take(syntax.text_opener)
                yield from self._text()
            # Only a format that closes its texts can go back to reasoning.
            may_reason = expected.may_reason and syntax.has_text_closer

    def _reasoning(self) -> Reading[None]:
        syntax, scanner = self._syntax, self._scanner
        self.in_reasoning = True
        yield from scanner.take(syntax.before_reasoning)
        may_call = self._readers and not (self._expected.has_grammar or self._has_answered)
        end = syntax.closer_or_call if may_call else syntax.reasoning_closer
        found = yield from scanner.until(end, self._add_reasoning)
        held: list[str] = []
        if found and may_call and found["call"] is not None:
            yield from scanner.until(syntax.reasoning_closer, held.append)
        self.in_reasoning = False
        if held and (yield from scanner.peek(_TURN_END)):
            self._add_last_calls("".join(held))
        elif held:
            self._add_reasoning("".join(held))
        is_constrained = self._expected.is_constrained
        yield from scanner.take(syntax.after_reasoning if is_constrained else _LINE_BREAKS)

    def _add_last_calls(self, reasoning: str) -> None:
        """Take the calls that end the reasoning of a turn that has nothing else.

        A call that further words follow is a draft, which the model may have rejected.
        """
        expected = replace(self._expected, start="text", may_reason=False, streams_calls=False)
        parser = ReplyParser(self._syntax, expected)
        calls: list[Piece] = []
        for piece in parser.feed(reasoning) + parser.end(cut=False):
            if piece.kind != "text":
                calls.append(piece)
            elif piece.text.strip():
                calls.clear()
        self._add_reasoning(reasoning[: calls[0].start] if calls else reasoning)
        self._pieces += calls

    def _text(self) -> Reading[None]:
        """Read a text, up to its closer or through the calls that follow it."""
        syntax, scanner = self._syntax, self._scanner
        readers = [reader for reader in self._readers if reader.form.follows_text]
        if not readers or self._expected.is_constrained:
            self.is_done = syntax.text_end is None and not self._has_called
            end = syntax.value_end if self._expected.is_constrained else syntax.text_end
            yield from scanner.until(end or _NOTHING, self._add_text)
            return
        while found := (yield from scanner.until(syntax.call_or_text_end, self._add_text)):
            if found["call"] is None or (yield from self._calls(readers)):
                return
            start = scanner.offset
            if character := (yield from scanner.take(_CHARACTER)):
                self._add_text(character[0], start)

    def _calls(self, readers: list[CallReader]) -> Reading[bool]:
        """Read the calls that start here, in the first format that fits. Return whether any do."""
        for reader in readers:
            if (yield from self._call(reader, reader.first_head)):
                while (yield from self._call(reader, reader.next_head)):
                    pass
                yield from reader.close(self._scanner)
                return True
        return False

    def _call(self, reader: CallReader, head: Pattern) -> Reading[bool]:
        """Read one call. If none begins here, go back and return False."""
        scanner, expected = self._scanner, self._expected
        if scanner.offset < self._no_calls_before or not (yield from scanner.peek(head)):
            return False
        begin = partial(self._begin_call, scanner.offset)
        call = Call(begin, self._add_arguments, streams=expected.streams_calls)
        scanner.mark()
        self.in_call = True
        try:
            yield from reader.read(scanner, head, expected.tools, call)
        except Malformed:
            if not call.has_begun:
                self._go_back()
            else:
                self.has_broken_call = True
                if scanner.is_cut:  # What is left is half a marker or half a number.
                    yield from scanner.until(_NOTHING, lambda _: None)
        self.in_call = False
        return call.has_begun

    def _go_back(self) -> None:
        """Return to the start of what was no call."""
        failed_at = self._scanner.offset
        self._scanner.rewind()
        self._read_in_vain += failed_at - self._scanner.offset
        if self._read_in_vain > _MOST_READINGS * failed_at + _FREE_CHARACTERS:
            self._no_calls_before = failed_at

    def _begin_call(self, start: int, name: str) -> None:
        self._has_called = self._has_answered = True
        self._scanner.unmark()
        self._pieces.append(Piece("call", name, start))

    def _add_arguments(self, text: str) -> None:
        self._pieces.append(Piece("arguments", text))

    def _add_reasoning(self, text: str) -> None:
        self._pieces.append(Piece("reasoning", without_symbols(text)))

    def _add_text(self, text: str, start: int | None = None) -> None:
        self._has_answered = True
        start = self._scanner.passed_from if start is None else start
        self._pieces.append(Piece("text", without_symbols(text), start, start + len(text)))
