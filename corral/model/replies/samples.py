"""Has a chat template write sample turns, in which each value is a word to look for."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from corral.model.replies.formats import TAG
from corral.model.tokenizer import count_shared

REASONING, TEXT = "Zq7reasoning", "Zq7text"
FUNCTIONS = ("zq7function", "zq7other")
CALL_IDS = ("zq7callaa", "zq7callbb")

# A tag that a value interrupts, such as `<function=`, counts as one unit on each side of the value.
_UNIT = re.compile(rf"{TAG.pattern}|<[^<>\n]*\Z|\A[^<>\n]*>|\w+|.", re.DOTALL)


class Unlearnable(Exception):
    """The template does not show a format that can be described. The argument says why."""


@dataclass(frozen=True)
class SampleTurn:
    """An assistant's turn. The calls have the ids of `CALL_IDS`."""

    reasoning: str = ""
    text: str = ""
    calls: tuple[tuple[str, dict[str, Any]], ...] = ()


Render = Callable[[SampleTurn | None, bool], str]
"""Returns what follows a question: the turn, or the prompt for one, with thinking on or off.

It returns "" if the template refuses.
"""


class Samples:
    """One template's turns, as its model would generate them."""

    def __init__(self, render: Render, stops: Collection[str]) -> None:
        self.render = render
        self._stops = stops
        self.prompt = render(None, True)

    def reply(self, turn: SampleTurn) -> str:
        """Return the turn from where the prompt ends to where generating stops."""
        text = self.render(turn, True)
        shared = self.prompt if text.startswith(self.prompt) else shared_start(self.prompt, text)
        return self.until_stop(text.removeprefix(shared))

    def until_stop(self, text: str) -> str:
        for stop in self._stops:
            text = text.partition(stop)[0]
        return text


def call_of(*arguments: dict[str, Any], reasoning: str = "", text: str = "") -> SampleTurn:
    """Return a turn that makes a call with each of the arguments."""
    return SampleTurn(reasoning, text, tuple(zip(FUNCTIONS, arguments, strict=False)))


def units(text: str) -> list[str]:
    """Split a text into tags, words and single characters."""
    return _UNIT.findall(text)


def shared_start(one: str, other: str) -> str:
    """Return what both texts start with, without splitting a tag or a word."""
    own = units(one)
    return "".join(own[: count_shared(own, units(other))])


def shared_end(one: str, other: str) -> str:
    """Return what both texts end with, without splitting a tag or a word."""
    own = units(one)
    return "".join(own[len(own) - count_shared(own[::-1], units(other)[::-1]) :])


def text_between(text: str, first: str, second: str) -> str | None:
    """Return the text between two words, or None unless they come in this order."""
    between, found, _ = text.partition(first)[2].partition(second)
    return between if found else None
