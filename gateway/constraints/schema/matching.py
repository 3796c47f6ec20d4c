"""Matches texts against a schema's patterns.

The standard gives a pattern JavaScript's meaning, but many are written and checked in Python. So a
text must match in each of the two languages that can read the pattern. One that neither reads is
respelt first.
"""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable

import regress

from corral.gateway.constraints.schema import dialects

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
def readable(pattern: str) -> str:
    """Return the pattern, in JavaScript's syntax if it is written in another language's."""
    if _own_searches(pattern) and not dialects.has_posix_class(pattern):
        return pattern
    respelt = dialects.to_javascript(pattern)
    return respelt if _own_searches(respelt) else pattern


@functools.lru_cache(maxsize=1024)
def _searches(pattern: str) -> list[Search]:
    # JavaScript's older syntax comes last, because it reads \Z and \p as letters.
    flags = "u" if r"\p{" in pattern.lower() else ""
    return _own_searches(readable(pattern)) or [regress.Regex(pattern, flags).find]


def _own_searches(pattern: str) -> list[Search]:
    """Return a search for each of the two languages that can read the pattern as it stands."""
    searches: list[Search] = []
    with contextlib.suppress(regress.RegressError):
        searches.append(regress.Regex(pattern, "u").find)
    if searches and "[^]" in pattern:  # Any character, which Python would misread.
        return searches
    with contextlib.suppress(re.error, OverflowError), warnings.catch_warnings(action="ignore"):
        searches.append(re.compile(pattern).search)
    return searches
