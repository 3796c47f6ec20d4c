"""Turns a format's fixed text into the patterns that find it in a reply.

Models vary the whitespace between markers, so that is free. Whitespace beside a value or a text is
not: only as much as the format has there belongs to the marker.
"""

from collections.abc import Iterable

import regex

from corral.model.replies.formats import ID, INDEX, KEY, NAME, REST, SLOT, TAG
from corral.model.replies.symbols import ANY_SYMBOL, CUT, STOPPED, Symbols
from corral.model.tokenizer import count_shared

# Every repeat has a bound, so that the text which a pattern holds back has one too.
LAYOUT = r"\s{0,64}+"
END = f"[{STOPPED}{CUT}]"

_UNIT = regex.compile(rf"{SLOT.pattern}|{TAG.pattern}|\w+|\S")
_SLOTS = {
    NAME: rf"(?P<name>[^\n{ANY_SYMBOL}]{{1,256}}?)",
    ID: r"[\w.:-]{1,128}?",
    INDEX: r"[0-9]{1,9}+",
    REST: r"(?:(?<![\w.-])|(?![\w.-]))[^\n]{0,64}?",
    KEY: rf"(?P<key>[^\n{ANY_SYMBOL}]{{1,256}}?)",
}
# With no marker before it, a key must not run on into whatever else has the same sign after it.
_UNMARKED_KEY = rf"(?P<key>[^\n'\"=,(){{}}{ANY_SYMBOL}]{{1,256}}?)"


def any_of(patterns: Iterable[str]) -> str:
    """Return a pattern for any of the patterns. With none, it matches nothing."""
    return f"(?:{'|'.join(dict.fromkeys(patterns)) or '(*FAIL)'})"


def ahead(pattern: str) -> str:
    """Return a pattern that looks ahead, and does not take a later name or key for this one."""
    return f"(?={regex.sub(r'[(][?]P<(name|key)>', '(?:', pattern)})"


class Patterns:
    """Writes patterns for one model's symbols."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols

    def marker(self, literal: str) -> str:
        """Return a pattern for the literal, without the whitespace at its ends."""
        return LAYOUT.join(self._units(literal))

    def after_layout(self, literal: str) -> str:
        return LAYOUT + self.marker(literal)

    def opener(self, literal: str) -> str:
        """Return a pattern for the marker before a value, which takes none of its whitespace."""
        return self.marker(literal) + optional(trailing_space(literal))

    def closer(self, literal: str) -> str:
        """Return a pattern for the marker after a value, which takes none of its whitespace."""
        return optional(_leading_space(literal)) + self.marker(literal)

    def beginning(self, literal: str) -> str:
        """Like `closer`, but its first markers match without the rest."""
        first, *rest = self._units(literal) or [""]
        more = "".join(f"(?:{LAYOUT}{unit}" for unit in rest) + ")?" * len(rest)
        return optional(_leading_space(literal)) + first + more

    def shared(self, one: str, other: str) -> str:
        """Return a pattern for the markers that both literals begin with, if they are several."""
        own = self._units(one)
        units = own[: count_shared(own, self._units(other))]
        is_telling = len(units) > 2 or any(map(_is_marker, units))
        return LAYOUT.join(units) if is_telling else "(*FAIL)"

    def _units(self, literal: str) -> list[str]:
        units = [unit[0] for unit in _UNIT.finditer(self.symbols.encode(literal))]
        patterns = [_SLOTS.get(unit) or regex.escape(unit) for unit in units]
        if KEY in units[:2] and units[0] in (KEY, ","):
            patterns[units.index(KEY)] = _UNMARKED_KEY
        return patterns


def optional(whitespace: str) -> str:
    return f"(?:{regex.escape(whitespace)})?" if whitespace else ""


def trailing_space(literal: str) -> str:
    return literal.removeprefix(literal.rstrip())


def _leading_space(literal: str) -> str:
    return literal.removesuffix(literal.lstrip())


def _is_marker(text: str) -> bool:
    """Return whether the text holds a tag or a symbol, which prose is unlikely to."""
    return bool(regex.search(rf"<.+>|\[.+\]|[{ANY_SYMBOL}]", text))
