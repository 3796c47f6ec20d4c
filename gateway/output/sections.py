"""Splits an answer into sections, for the dialects that reply in items or blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from corral.gateway.output.delta import Delta, ScoredToken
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
    tokens: Sequence[ScoredToken] = ()
    """Those of the text by which it grew."""


class Sections:
    """Arranges deltas into reasoning, text, calls and what is late, however they were split."""

    def __init__(self) -> None:
        self.all: list[Section] = []
        self.end = Delta(0)
        """The last delta, which says why the answer ended."""

    def feed(self, delta: Delta) -> Iterator[Change]:
        """Yield the changes that a delta makes.

        Sections change in place, so use each change before taking the next.
        """
        self.end = delta
        for part in filter(None, (delta, delta.late)):
            if part.reasoning:
                yield from self._add("reasoning", part.reasoning)
            if part.text:
                yield from self._add("text", part.text, tokens=part.tokens)
            for call in part.calls:
                yield from self._add("call", call.arguments, call)
        if delta.finish:
            if not self.all:
                yield from self._add("text", "")
            yield from self._close(cut=delta.finish == "length")

    def _add(
        self,
        kind: Kind,
        text: str,
        call: ToolCall | None = None,
        tokens: Sequence[ScoredToken] = (),
    ) -> Iterator[Change]:
        last = self.all[-1] if self.all else None
        if not last or last.kind != kind or (call and last.call and call.id != last.call.id):
            yield from self._close()
            self.all.append(Section(len(self.all), kind, call))
            yield Change("opened", self.all[-1])
        self.all[-1].pieces.append(text)
        yield Change("grew", self.all[-1], tokens)

    def _close(self, *, cut: bool = False) -> Iterator[Change]:
        if self.all and (last := self.all[-1]).state == "open":
            is_cut = not _is_json(last.text) if last.call else cut
            last.state = "cut" if is_cut else "whole"
            yield Change("closed", last)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True
