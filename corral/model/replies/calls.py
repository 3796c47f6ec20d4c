"""Reads tool calls in one format, and reports their arguments as they come."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from corral.model.replies.formats import CallFormat
from corral.model.replies.literals import LiteralReader
from corral.model.replies.parameters import ParameterReader
from corral.model.replies.patterns import END, LAYOUT, Patterns, any_of
from corral.model.replies.scanner import Malformed, Pattern, Reading, Scanner

Schemas = Mapping[str, dict[str, Any] | None]
"""The schema of each function's arguments, by its name."""

_OBJECT = Pattern(rf"{LAYOUT}\{{")
_KEY_SOURCE = rf"{LAYOUT},?{LAYOUT}[\"'](?P<key>[\w-]{{1,64}}+)[\"']{LAYOUT}:{LAYOUT}"
_KEY = Pattern(_KEY_SOURCE)
_CUT_KEY = Pattern(rf"[\s,\"\w]{{0,64}}+(?={END})")
_OBJECT_END = Pattern(rf"{LAYOUT}\}}")
_MORE_ARGUMENTS = Pattern(r"""[\s,:\]}]{0,64}+["']?[^"'\n<]{1,64}+["']\s{0,64}+:""")
_FIRST_VALUE = re.compile(r'"\s*:\s*\S')


class Call:
    """A call that is being read. Until it has begun, it may still turn out to be text."""

    def __init__(
        self, begin: Callable[[str], None], write: Callable[[str], None], *, streams: bool
    ) -> None:
        """With `streams`, it begins at its first value, and otherwise once it is whole."""
        self._begin = begin
        self._write = write
        self._streams = streams
        self._held: list[str] = []
        self._closer = ""
        self.last_written = ""
        self.name: str | None = None
        self.has_begun = False

    def write(self, arguments: str) -> None:
        """Add to the arguments."""
        self.last_written = (self.last_written + arguments)[-64:]
        if self.has_begun:
            self._write(arguments)
            return
        self._held.append(arguments)
        if self._streams and self.name and _FIRST_VALUE.search("".join(self._held[-3:])):
            self._announce()

    def write_closer(self, closer: str) -> None:
        """Keep the end of the arguments for `finish`, so that a broken call is never valid JSON."""
        self._closer = closer

    def finish(self) -> None:
        self.write(self._closer)
        self._announce()

    def _announce(self) -> None:
        if not self.has_begun:
            assert self.name
            self.has_begun = True
            self._begin(self.name)
            self._write("".join(self._held))


class CallReader:
    """Reads the calls of one format."""

    def __init__(self, form: CallFormat, patterns: Patterns) -> None:
        self.form = form
        self._literals = LiteralReader(patterns.symbols.spell)
        self._parameters = form.parameters and ParameterReader(form, form.parameters, patterns)

        def head(lead: str) -> str:
            if form.object_keys:
                return rf"{patterns.after_layout(lead)}{LAYOUT}(?=\{{)"
            start = self._parameters.start if self._parameters else rf'(?={LAYOUT}[{{"])'
            return patterns.after_layout(lead + form.head) + start

        self._own_keys = {*re.findall(r'"(\w+)":', form.head + form.tail), "id", "type"}
        # Arguments that end so may have lost a brace, and have taken that of the call's object.
        tails = [rf'"{key}": "[^"]*"' for key in re.findall(r'"(\w+)":', form.tail)]
        self._doubtful_end = re.compile(any_of([r'\}"?', *tails]) + r"\s*\Z")
        self.first_head = Pattern(head(form.opener))
        self.next_head = Pattern(any_of(map(head, form.betweens)))
        # Llama parts its calls with semicolons, which its template never shows.
        self._after_calls = Pattern(LAYOUT if form.opener else f"{LAYOUT};?{LAYOUT}")
        self._closer = Pattern(LAYOUT + patterns.beginning(form.closer))
        self._whole_closer = patterns.symbols.encode("".join(form.closer.split()))

    def read(self, scanner: Scanner, head: Pattern, schemas: Schemas, call: Call) -> Reading[None]:
        """Read one call from its head on, or raise `Malformed`."""
        found = yield from scanner.expect(head)
        if self.form.object_keys:
            yield from self._object(scanner, self.form.object_keys, schemas, call)
        else:
            call.name = _offered(found["name"], schemas)
            if self._parameters:
                schema = schemas[call.name]
                yield from self._parameters.read(scanner, schema, set(schemas), call.write)
            else:
                yield from self._json_arguments(scanner, call)
        # A brace too many has ended the arguments early.
        if not self._parameters and (yield from scanner.peek(_MORE_ARGUMENTS)):
            raise Malformed
        call.finish()

    def close(self, scanner: Scanner) -> Reading[None]:
        """Read as much of the closer as the model wrote, and the whitespace after it."""
        closed = yield from scanner.take(self._closer)
        yield from scanner.take(self._after_calls)
        written = "".join(closed[0].split()) if closed else ""
        if missing := self._whole_closer.removeprefix(written):
            # The reply may end in the middle of a marker.
            starts = (re.escape(missing[:end]) for end in range(2, len(missing)))
            yield from scanner.take(Pattern(f"(?:{'|'.join(starts)})(?={END})"))

    def _object(
        self, scanner: Scanner, keys: tuple[str, str], schemas: Schemas, call: Call
    ) -> Reading[None]:
        """Read a call that is one JSON object, with its keys in any order."""
        name_key, arguments_key = keys
        has_arguments = False
        yield from scanner.expect(_OBJECT)
        while found := (yield from scanner.take(_KEY)):
            if found["key"] in (arguments_key, "arguments", "parameters") and not has_arguments:
                yield from self._json_arguments(scanner, call)
                has_arguments = True
                continue
            if found["key"] not in self._own_keys:  # It may be an argument that lost its place.
                raise Malformed
            pieces: list[str] = []
            try:
                yield from self._literals.read(scanner, pieces.append)
            except Malformed:
                if call.name and has_arguments and scanner.has_ended:  # Only its id is cut off.
                    return
                raise
            if found["key"] == name_key and pieces[0] == '"' and not call.name:
                call.name = _offered(json.loads("".join(pieces)), schemas)
        is_closed = yield from scanner.take(_OBJECT_END)
        # With no marker before it, an object that has only a name is more likely data.
        if not (call.name and (has_arguments or (is_closed and self.form.opener.strip()))):
            raise Malformed
        if not is_closed:
            if self._doubtful_end.search(call.last_written):
                raise Malformed
            yield from scanner.take(_CUT_KEY)
        if not has_arguments:
            call.write("{}")

    def _json_arguments(self, scanner: Scanner, call: Call) -> Reading[None]:
        if (yield from scanner.peek(_OBJECT)):
            yield from self._literals.read(scanner, call.write, call.write_closer)
            return
        pieces: list[str] = []
        yield from self._literals.read(scanner, pieces.append)
        written = "".join(pieces)
        if written.startswith('"'):  # Some models write the object as a string.
            written = json.loads(written).strip()
        arguments = "{}" if written in ("", "null") else self._literals.as_json(written)
        if not (arguments and arguments.startswith("{")):
            raise Malformed
        call.write(arguments[:-1])
        call.write_closer("}")


def _offered(name: str, schemas: Schemas) -> str:
    if name not in schemas:
        raise Malformed
    return name
