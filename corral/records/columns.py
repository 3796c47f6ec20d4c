"""Matches the names that a person types with a file's columns, and makes names that are free."""

import functools
import itertools
import unicodedata
from collections.abc import Collection, Iterable

from corral.errors import quote

_MOST_LISTED = 50


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Return a name without its case and decoration, such as `first_name` for `*First name:`."""
    words = unicodedata.normalize("NFC", name).casefold().strip(" \t\xa0\ufeff#*:")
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


def free_name(name: str, taken: Iterable[str]) -> str:
    """Return `name`, or if that is taken in any case, the first free of `name_2`, `name_3`..."""
    used = {each.casefold() for each in taken}
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate.casefold() not in used)
