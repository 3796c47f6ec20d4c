"""Matches the names that a person types with a file's columns, and makes names that are free."""

import functools
import unicodedata
from collections.abc import Collection, Iterable

from corral.errors import quote

_MOST_LISTED = 50
# Normalizing a run of accents takes quadratic time, and nobody types a name that is longer.
_LONGEST_NAME = 1000


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Return a name without its case and decoration, such as `first_name` for `*First name:`."""
    if len(name) <= _LONGEST_NAME:
        name = unicodedata.normalize("NFC", name)
    words = name.casefold().strip(" \t\xa0\ufeff#*:")
    return "_".join(words.replace("-", " ").split())


def matching_columns(name: str, columns: Collection[str]) -> list[str]:
    """Return the columns that have exactly this name, or else those that have it in any case."""
    return [column for column in columns if column == name] or [
        column for column in columns if column and column_key(column) == column_key(name)
    ]


def missing_columns(names: Iterable[str], columns: Collection[str]) -> list[str]:
    """Return the names that match no column."""
    return [name for name in names if not matching_columns(name, columns)]


def list_columns(columns: Iterable[str]) -> str:
    """Return the columns' names for a message."""
    names = [quote(name) for name in columns if name]
    rest = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + rest or "none"


class FreeNames:
    """Makes names that differ, in any case, from those that are taken and from each other."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {name.casefold() for name in taken}
        self._last_numbers: dict[str, int] = {}

    def take(self, name: str) -> str:
        """Return `name`, or if that is taken, the first free of `name_2`, `name_3`..."""
        candidate = name
        number = self._last_numbers.get(name.casefold(), 1)
        while candidate.casefold() in self._taken:
            number += 1
            candidate = f"{name}_{number}"
        self._last_numbers[name.casefold()] = number
        self._taken.add(candidate.casefold())
        return candidate
