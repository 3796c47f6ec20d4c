"""Detects a tool call whose text may be damaged by a lost, doubled or misplaced marker.

A string may hold markers, as a file about this very format does. It is doubted only where one slip
in another call would have given the same text. A doubted call is reported as broken.
"""

from dataclasses import dataclass

import regex

from corral.model.replies.formats import KEY, TAG, CallFormat, Parameters
from corral.model.replies.patterns import Patterns, any_of

_TAG_NAME = regex.compile(r"</?([^\s=>]+)")
_BEFORE_A_STRING = tuple(",:=[]{}()")
_STRAY_IN_KEY = regex.compile(
    r"""
      <[^<>]*> | ><                         # a tag
    | ^[:\[] | [:\[]$ | ^[^\[]*\]            # a colon or a bracket of the key's neighbours
    | :(?:true|false|null|-?\d++):?\p{L}    # a value and the next key, whose comma is lost
    """,
    regex.VERBOSE,
)


@dataclass(frozen=True)
class Neighbours:
    """The names of what a string of one call could have run on into."""

    absent: tuple[str, ...]
    """The parameters that the function lists and the call lacks."""
    is_open: bool
    """The function takes parameters of any name, so the call could lack any."""
    functions: tuple[str, ...]

    @property
    def may_lack_any(self) -> bool:
        return self.is_open or bool(self.absent)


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
        self._quote = quote = patterns.symbols.encode(parameters.string.closer)
        sign = regex.escape(parameters.string.opener.removesuffix(parameters.string.closer))
        # The end of a string and the next key, with one of the signs around that key damaged.
        self._next_key = regex.compile(
            rf"{quote}(?:,\s?(?P<key>\w[\w.-]{{0,63}}+)(?:{sign}|\W?{quote})"
            rf"|\W{{0,2}}(?P<key>\w[\w.-]{{0,63}}+){sign})"
        )

    def is_doubtful(self, text: str, neighbours: Neighbours) -> bool:
        quote = self._quote
        if quote not in text:
            return False
        if has_doubled_quote(text, quote):
            return True
        for found in self._next_key.finditer(text, overlapped=True):
            if neighbours.is_open or found["key"] in neighbours.absent:
                return True
        # A string that has run on ends where a later one does, and so holds that one's opener.
        before_first, before_last = text.partition(quote)[0], text.rpartition(quote)[0]
        if not precedes_a_string(before_last):
            return before_last.rstrip().endswith(neighbours.absent)
        return (
            text.count(quote) % 2 == 1
            or not precedes_a_string(before_first)
            or any(name in before_last for name in (*neighbours.absent, *neighbours.functions))
        )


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

    def is_doubtful(self, text: str, neighbours: Neighbours) -> bool:
        return self._has_stray_tag(text) or self._has_neighbour(text, neighbours)

    def _has_stray_tag(self, text: str) -> bool:
        """Return whether the text begins or ends with a tag of the format that has no partner."""
        for found in (self._first_tag.match(text), self._last_tag.match(text)):
            if found and not _has_partner(found[1], text):
                return True
        return False

    def _has_neighbour(self, text: str, neighbours: Neighbours) -> bool:
        """Return whether the text holds the start of another parameter, or its own end."""
        last_closer = text.rfind(self._closer)
        for key in self._key.finditer(text, overlapped=True):
            if neighbours.is_open or key["key"] in neighbours.absent:
                return True
            is_in_place = text.endswith("\n", 0, key.start()) or not self._starts_lines
            if is_in_place and key.start() > last_closer:
                return True
        before, end, after = text.partition(self._end)
        if not (end and neighbours.may_lack_any) or _has_partner(self._closer, before):
            return False
        return neighbours.is_open or after.startswith((self._between, *neighbours.absent))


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
