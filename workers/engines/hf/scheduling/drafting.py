"""Guesses a sequence's next tokens from its own prompt and answer, for one step to check."""

import itertools
import sys
from collections.abc import Sequence
from typing import NamedTuple

_LONGEST_MATCH = 8
"""Longer matches are taken to be no surer than this one."""
_LEARNING_RATE = 1 / 8


class Draft(NamedTuple):
    tokens: list[int]
    gain: float
    """How many of them are expected to be right."""


class PromptLookup:
    """Finds the longest end of a sequence that also stands earlier, and proposes what followed.

    It scores its guess of every token, drafted or not, so it learns at no cost when to draft.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        """The sequence's own, which grow."""
        # A character for each token, because a string is searched at the speed of C.
        self._text = "".join(map(_character, tokens))
        self._chances = [1 - 0.8**length for length in range(_LONGEST_MATCH + 1)]
        """How likely a match of each length is to go on."""
        self._matched, self._source = self._search()
        """The length of the match, and the position of the token that follows it."""

    def draft(self, limit: int, least_chance: float, unknown: int = 0) -> Draft:
        """Return up to `limit` tokens, as far as all are right with at least this chance.

        They follow the `unknown` tokens that are still being chosen, which must be guessed too.
        """
        self._catch_up()
        chance, chances = 1.0, []
        for count in range(unknown + limit):
            chance *= self._chances[min(self._matched + count, _LONGEST_MATCH)]
            if chance < least_chance:
                break
            chances.append(chance)
        # A match that runs into the sequence's end is a repetition, and may go on repeating.
        following = itertools.cycle(self._tokens[self._source : self._source + len(chances)])
        tokens = list(itertools.islice(following, unknown, len(chances)))
        return Draft(tokens, gain=sum(chances[unknown:]))

    def _catch_up(self) -> None:
        for token in self._tokens[len(self._text) :]:
            self._text += _character(token)
            if length := self._matched:
                was_right = self._tokens[self._source] == token
                self._chances[length] += (was_right - self._chances[length]) * _LEARNING_RATE
                if was_right:
                    self._source += 1
                    self._matched = min(length + 1, _LONGEST_MATCH)
                    continue
            self._matched, self._source = self._search()

    def _search(self) -> tuple[int, int]:
        """Return the length and the end of the latest of the longest matches."""
        text, matched, end = self._text, 0, len(self._text) - 1
        while matched < _LONGEST_MATCH and (start := text.rfind(text[-matched - 1 :], 0, end)) >= 0:
            matched += 1
            end = start + matched
        return matched, end


def _character(token: int) -> str:
    return chr(token % sys.maxunicode)
