"""Splits an answer into sections, for the dialects that reply in items or blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from corral.gateway.output.delta import Delta
from corral.gateway.prompt.conversation import ToolCall

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Section:
    """One part of an answer: its reasoning, its text or one tool call."""

    index: int
    kind: Kind
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)
    state: Literal["open", "whole", "cut"] = "open"

    @property
    def text(self) -> str:
        """The text so far. For a call, that is its arguments."""
        return "".join(self.pieces)


class Change(NamedTuple):
    """An event in which a section was opened, grew or was closed."""

    what: Literal["opened", "grew", "closed"]
    section: Section


class Sections:
    """Arranges deltas into reasoning, then text, then calls, however the answer was split.

    Text may follow a call, so calls are held until the end. No client would run them sooner.
    """

    def __init__(self) -> None:
        self.all: list[Section] = []
        self.end = Delta(0)
        """The last delta, which says why the answer ended."""
        self._calls: list[ToolCall] = []

    def feed(self, delta: Delta) -> Iterator[Change]:
        """Yield the changes that a delta makes.

        Sections change in place, so use each change before taking the next.
        """
        self.end = delta
        self._calls += delta.calls
        if delta.reasoning:
            yield from self._add("reasoning", delta.reasoning)
        if delta.text or (delta.finish and not (self.all or self._calls)):
            yield from self._add("text", delta.text)
        if delta.finish:
            yield from self._close(cut=delta.finish == "length")
            for call in self._calls:
                yield from self._add("call", call.arguments, call)
                yield from self._close()

    def _add(self, kind: Kind, text: str, call: ToolCall | None = None) -> Iterator[Change]:
        if call or not self.all or self.all[-1].kind != kind:
            yield from self._close()
            self.all.append(Section(len(self.all), kind, call))
            yield Change("opened", self.all[-1])
        self.all[-1].pieces.append(text)
        yield Change("grew", self.all[-1])

    def _close(self, *, cut: bool = False) -> Iterator[Change]:
        if self.all and self.all[-1].state == "open":
            self.all[-1].state = "cut" if cut else "whole"
            yield Change("closed", self.all[-1])
