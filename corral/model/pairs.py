"""Joins a query and a document into the input of a cross-encoder."""

from dataclasses import dataclass
from typing import NamedTuple

import tokenizers


class Pair(NamedTuple):
    """The token ids of two texts, with the special tokens around them."""

    ids: list[int]
    second_segment: int
    """Where the token type changes from 0 to 1. It is the length if the model has one type."""


@dataclass(frozen=True)
class PairFormat:
    """The special tokens that a tokenizer puts before, between and after two texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    first_type_between: int | None
    """How many of those between belong to the first segment, or None if there is no second."""

    @classmethod
    def of(cls, tokenizer: tokenizers.Tokenizer) -> "PairFormat":
        sample = tokenizer.encode("a", "b", add_special_tokens=True)
        first, second = (
            [at for at, owner in enumerate(sample.sequence_ids) if owner == text] for text in (0, 1)
        )
        ids, types, gap = sample.ids, sample.type_ids, slice(first[-1] + 1, second[0])
        return cls(
            ids[: first[0]],
            ids[gap],
            ids[second[-1] + 1 :],
            types[gap].count(0) if types[second[0]] else None,
        )

    @property
    def special_tokens(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def join(self, first: list[int], second: list[int]) -> Pair:
        ids = [*self.before, *first, *self.between, *second, *self.after]
        if self.first_type_between is None:
            return Pair(ids, len(ids))
        return Pair(ids, len(self.before) + len(first) + self.first_type_between)


def cut_longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Return the lengths of two texts once the longer has given up tokens until both fit.

    Of an odd room, the text that was longer keeps the extra token, as in `tokenizers`.
    """
    if first > second:
        return cut_longest_first(second, first, room)[::-1]
    first = min(first, max(room // 2, room - second))
    return first, min(second, room - first)
