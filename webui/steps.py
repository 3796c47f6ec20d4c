"""Bounds the work of parsing Markdown to a number of steps for each character.

markdown-it reads some texts again and again. Ordinary answers take a small part of these steps.
"""

from markdown_it.parser_inline import ParserInline
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

_FREE_STEPS, _STEPS_PER_CHARACTER = 50_000, 2
_CHARACTERS_PER_STEP = 16


class TooManySteps(Exception):
    pass


def allowance(source: str) -> dict[str, int]:
    """Return the environment in which a text is parsed."""
    return {"steps_left": _FREE_STEPS + _STEPS_PER_CHARACTER * len(source)}


def spend(state: StateBlock | StateInline, steps: int) -> None:
    state.env["steps_left"] -= steps
    if state.env["steps_left"] < 0:
        raise TooManySteps


def count_line(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Spend steps whenever the rules are tried on a line. This rule never matches."""
    spend(state, 1 + (state.eMarks[start] - state.bMarks[start]) // _CHARACTERS_PER_STEP)
    return False


class CountingInlineParser(ParserInline):
    """Spends a step for each token that it passes in looking for the end of a link."""

    def skipToken(self, state: StateInline) -> None:
        spend(state, 1)
        super().skipToken(state)
