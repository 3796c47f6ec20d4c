"""Reads a value that is spelt as JSON, as Python or nearly so, and writes it as JSON as it goes."""

import json
from collections.abc import Callable

import regex

from corral.model.replies.damage import has_doubled_quote, is_doubtful_key, precedes_a_string
from corral.model.replies.scanner import Malformed, Pattern, Reading, Scanner, Write
from corral.model.replies.symbols import ANY_SYMBOL, STOPPED

CONSTANTS = {"True": "true", "False": "false", "None": "null"}
"""Python's spellings, with JSON's."""
_DIGITS = "[0-9]{1,4096}+"
SCALAR = (
    rf"(?:-?(?:0|(?!0){_DIGITS})(?:\.{_DIGITS})?(?:[eE][+-]?{_DIGITS})?"
    "|true|false|null|True|False|None)"
)

# Clients' JSON parsers give up at about 200.
_MAX_DEPTH = 128
_SPACE = r"[ \t\r\n]{0,256}+"
_NEXT = Pattern(rf"(?P<comma>{_SPACE},)?(?P<space>{_SPACE})(?P<closer>[\]}}])?")
_COLON = Pattern(f"{_SPACE}:{_SPACE}")
VALUE_AHEAD = rf"(?={_SPACE}(?:[\[{{\"'<{ANY_SYMBOL}]|{SCALAR}(?![\w.:])))"
"""What tells the end of a key that has no quotes, since a key may hold a colon."""
_BARE_KEY = Pattern(rf"[^\n,\"'{{}}{ANY_SYMBOL}]{{1,256}}?(?=:{VALUE_AHEAD})")
_END = Pattern(_SPACE + STOPPED)
# A quote before a word cannot end a string in a list or an object, so it lacks only its escape.
_STRING_STOPS = {quote: Pattern(rf"{quote}(?!{_SPACE}\w)|\\") for quote in "\"'"}
_HEX = "[0-9a-fA-F]"
# Half a surrogate pair is no character, so it counts as an unknown escape.
_UNICODE = rf"u(?![dD][89a-fA-F]){_HEX}{{4}}|u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_JSON_ESCAPE = rf"(?P<json>[\"\\/bfnrt]|{_UNICODE})|'"
_PYTHON_ESCAPE = rf"x(?P<code>{_HEX}{{2}})|U(?P<code>00(?:0[1-9a-fA-F]|10){_HEX}{{4}})"


class LiteralReader:
    """Reads values. Valid JSON comes out as it was written.

    It also takes what models write when they are nearly right: a real line break, a bare quote
    or an unknown escape in a string, a comma before a closing bracket, and Python's spellings.
    """

    def __init__(
        self, spell: Callable[[str], str], own_quote: str | None = None, *, is_python: bool = False
    ) -> None:
        """`own_quote` is a marker around strings that have no escapes."""
        self._escape = Pattern(f"{_JSON_ESCAPE}|{_PYTHON_ESCAPE}" if is_python else _JSON_ESCAPE)
        self._spell = spell
        self._own_quote = own_quote
        own = regex.escape(own_quote) if own_quote else "(*FAIL)"
        self._quote = Pattern(f"{own}|[\"']")
        self._start = Pattern(rf"{_SPACE}(?:(?P<bracket>[\[{{])|(?P<scalar>{SCALAR})(?![\w.]))?")
        self._own_string_end = Pattern(rf"{own}(?={_SPACE}[,:\]}}{STOPPED}])")

    def read(
        self, scanner: Scanner, write: Write, write_closer: Write | None = None
    ) -> Reading[None]:
        """Read one value. The bracket that ends it goes to `write_closer`, if that is given."""
        closers: list[str] = []
        while True:
            start = yield from scanner.expect(self._start)
            if bracket := start["bracket"]:
                if len(closers) == _MAX_DEPTH:
                    raise Malformed
                write(bracket)
                closers.append("]" if bracket == "[" else "}")
            elif scalar := start["scalar"]:
                write(CONSTANTS.get(scalar, scalar))
            else:
                yield from self._string(scanner, write)
            writers = write, write_closer or write
            if not (yield from self._to_next_value(scanner, *writers, closers, bool(bracket))):
                return

    def as_json(self, text: str) -> str | None:
        """Return a whole text as JSON, or None if it is not one value."""
        pieces: list[str] = []
        scanner = Scanner()
        scanner.feed(text)
        scanner.end(cut=False)
        try:  # The text has ended, so a reader runs to its end without waiting.
            next(self.read(scanner, pieces.append), None)
            next(scanner.expect(_END), None)
        except Malformed:
            return None
        return "".join(pieces)

    def escaped(self, text: str) -> str:
        """Return text as it stands between the quotes of a JSON string."""
        return json.dumps(self._spell(text), ensure_ascii=False)[1:-1]

    def _to_next_value(
        self,
        scanner: Scanner,
        write: Write,
        write_closer: Write,
        closers: list[str],
        is_first: bool,
    ) -> Reading[bool]:
        """Read closing brackets, a comma and a key. Return whether another value follows."""
        while closers:
            found = yield from scanner.expect(_NEXT)
            if found["closer"]:
                if found["closer"] != closers.pop():
                    raise Malformed
                (write if closers else write_closer)(found["space"] + found["closer"])
                is_first = False
            elif bool(found["comma"]) == is_first:
                raise Malformed
            else:
                write(self._spaced(found[0]))
                if closers[-1] == "}":
                    yield from self._key(scanner, write)
                return True
        return False

    def _key(self, scanner: Scanner, write: Write) -> Reading[None]:
        if self._own_quote and (bare := (yield from scanner.take(_BARE_KEY))):
            if is_doubtful_key(bare[0]):
                raise Malformed
            write(f'"{self.escaped(bare[0])}"')
        else:
            yield from self._string(scanner, write)
        write(self._spaced((yield from scanner.expect(_COLON))[0]))

    def _spaced(self, separator: str) -> str:
        return f"{separator.strip()} " if self._own_quote and separator.strip() else separator

    def _string(self, scanner: Scanner, write: Write) -> Reading[None]:
        written: list[str] = []

        def write_text(text: str) -> None:
            written.append(text)
            write(self.escaped(text))

        quote = (yield from scanner.expect(self._quote))[0]
        stops = self._own_string_end if quote == self._own_quote else _STRING_STOPS[quote]
        write('"')
        while (stop := (yield from scanner.until(stops, write_text))) and stop[0] == "\\":
            escape = yield from scanner.take(self._escape)
            written.append("\\")
            if escape and escape["json"]:
                write("\\" + escape[0])
            elif escape:
                write(self.escaped("'" if escape[0] == "'" else chr(int(escape["code"], 16))))
            elif not scanner.is_cut or len(scanner.unread) > len(r"uXXXX\uXXXX"):
                write_text("\\")
            else:  # The cut may have fallen inside the escape.
                raise Malformed
        # If its last bare quote could open a string, it may have run on into its neighbour.
        text = "".join(written)
        before, bare_quote, _ = text.rpartition(quote)
        if not stop or (bare_quote and precedes_a_string(before)) or has_doubled_quote(text, quote):
            raise Malformed
        if quote == self._own_quote and 2 * quote in text:
            raise Malformed
        write('"')
