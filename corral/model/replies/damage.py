"""Tells when a call's text may be the work of a lost, doubled or misplaced marker.

A string may hold markers, as a file about this very format does. It is doubted only where one slip
in another call would have given the same text. A doubted call is reported as broken.
"""

import regex

from corral.model.replies.formats import KEY, TAG, CallFormat, Parameters
from corral.model.replies.patterns import Patterns, any_of

_TAG_NAME = regex.compile(r"</?([^\s=>]+)")
_BEFORE_A_STRING = tuple(",:=[]{}()")
_STRAY_IN_KEY = regex.compile(
    r"""^[^\w$@#]|[<>{}(),='"]|[:\[]$|^[^\[]*\]|:(?:true|false|null|-?\d)"""
)


def precedes_a_string(text: str) -> bool:
    """Return whether a quote after this text looks like the start of a string."""
    return not text or text.rstrip().endswith(_BEFORE_A_STRING)


def has_doubled_quote(text: str, quote: str) -> bool:
    """Return whether a string begins or ends with a quote that has no partner."""
    is_at_an_end = text.lstrip().startswith(quote) or text.rstrip(",)}] \n").endswith(quote)
    return is_at_an_end and text.count(quote) % 2 == 1


def is_doubtful_key(key: str) -> bool:
    """Return whether a key without quotes holds a sign that belongs beside it."""
    return bool(_STRAY_IN_KEY.search(key))


class QuotedStrings:
    """Judges the strings of a format in which one quote both opens and closes them."""

    def __init__(self, parameters: Parameters, patterns: Patterns) -> None:
        assert parameters.string
        self._quote = patterns.symbols.encode(parameters.string.closer)
        self._between = parameters.between
        self._sign = parameters.string.opener.removesuffix(parameters.string.closer)

    def is_doubtful(self, text: str, absent: set[str], functions: set[str]) -> bool:
        """`absent` has the function's parameters that the call does not give."""
        before, quote, _ = text.rpartition(self._quote)
        if not quote:
            return False
        if has_doubled_quote(text, quote):
            return True
        # A string that has run on ends where a later one does, and so holds that one's opener.
        names = tuple(absent | functions)
        is_opener = precedes_a_string(before) or before.rstrip().endswith(names)
        if is_opener and (text.count(quote) % 2 or any(name in before for name in names)):
            return True
        return any(quote + self._between + name + self._sign in text for name in absent)


class TaggedStrings:
    """Judges the strings of a format that has tags around each parameter."""

    def __init__(self, form: CallFormat, parameters: Parameters, patterns: Patterns) -> None:
        assert parameters.string
        encode, string = patterns.symbols.encode, parameters.string
        self._closer = encode(string.closer.strip())
        self._end = encode(string.closer)
        # A closer of plain characters counts only where it stands as the format has it.
        self._between = parameters.between if self._end == string.closer else ""
        self._key = regex.compile(patterns.marker(parameters.key + string.opener.lstrip()[:1]))
        self._starts_lines = parameters.between.endswith("\n")
        opening = parameters.key + string.opener
        self._first_tag = regex.compile(rf"\s*+({_any_tag(opening, patterns)})")
        closing = _any_tag(opening + string.closer + form.closer, patterns)
        self._last_tag = regex.compile(rf"(?r)({closing})\s*+")

    def is_doubtful(self, text: str, absent: set[str], functions: set[str]) -> bool:
        """`absent` has the function's parameters that the call does not give."""
        return self._has_stray_tag(text) or self._has_neighbour(text, absent)

    def _has_stray_tag(self, text: str) -> bool:
        """Return whether the text begins or ends with a tag of the format that has no partner."""
        for found in (self._first_tag.match(text), self._last_tag.match(text)):
            if found and not _has_partner(found[1], text):
                return True
        return False

    def _has_neighbour(self, text: str, absent: set[str]) -> bool:
        """Return whether the text holds the start of another parameter, or its own end."""
        last_closer = text.rfind(self._closer)
        for key in self._key.finditer(text, overlapped=True):
            is_in_place = text.endswith("\n", 0, key.start()) or not self._starts_lines
            if key["key"] in absent or (is_in_place and key.start() > last_closer):
                return True
        before, end, after = text.partition(self._end)
        is_in_place = bool(end) and after.startswith((self._between, *absent))
        return bool(absent) and is_in_place and not _has_partner(self._closer, before)


def _any_tag(layout: str, patterns: Patterns) -> str:
    """Return a pattern for any tag in a piece of a format."""
    tags = TAG.findall(layout.replace(KEY, "KEY"))
    escaped = (regex.escape(patterns.symbols.encode(tag)) for tag in tags)
    return any_of(escaped).replace("KEY", r"[^<>\n]{1,256}")


def _has_partner(tag: str, text: str) -> bool:
    """Return whether the text has the opener of a closing tag, or the closer of an opening one."""
    name = _TAG_NAME.match(tag)
    start = "<" if tag.startswith("</") else "</"
    return name is not None and start + name[1] in text
