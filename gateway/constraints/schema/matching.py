"""Matches texts against a schema's patterns.

The standard gives a pattern JavaScript's meaning, but many are written and checked in Python. So a
text must match in each of the two languages that can read the pattern.
"""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable

import regress

Search = Callable[[str], object]


def matches(pattern: str, text: str) -> bool:
    return all(search(text) is not None for search in _searches(pattern))


def syntax_error(pattern: str) -> str:
    """Return why neither language can read the pattern, or "" if one can."""
    try:
        _searches(pattern)
    except regress.RegressError as error:
        return str(error)
    return ""


@functools.lru_cache(maxsize=1024)
def _searches(pattern: str) -> list[Search]:
    searches: list[Search] = []
    with contextlib.suppress(regress.RegressError):
        searches.append(regress.Regex(pattern, "u").find)
    if searches and "[^]" in pattern:  # Any character, which Python would misread.
        return searches
    with contextlib.suppress(re.error, OverflowError), warnings.catch_warnings(action="ignore"):
        searches.append(re.compile(pattern).search)
    # JavaScript's older syntax comes last, because it would read Python's \Z as a letter.
    return searches or [regress.Regex(pattern).find]
