"""Reads arguments that are written one by one, and writes them as a JSON object as it goes."""

import json
import re
from typing import Any

from corral.model.replies.damage import Neighbours, QuotedStrings, TaggedStrings, is_doubtful_key
from corral.model.replies.formats import KEY, TAG, CallFormat, Markers, Parameters
from corral.model.replies.literals import SCALAR, VALUE_AHEAD, LiteralReader
from corral.model.replies.patterns import END, LAYOUT, Patterns, ahead, any_of
from corral.model.replies.scanner import Malformed, Pattern, Reading, Scanner, Write
from corral.model.replies.symbols import STOPPED
from corral.model.replies.value_types import (
    Allowed,
    allowed_for,
    listed_keys,
    takes_any_key,
    type_of,
)

_BRACKET = Pattern(rf"{LAYOUT}(?:(?P<array>\[)|\{{)")
_STRUCTURE = re.compile(r"[\[\]{}]")
_LEADING_ZEROS = re.compile(r"^\s*(?:\+|(-))?0*(?=[0-9])")


class ParameterReader:
    """Reads one format's parameters.

    A string stands as it is, so it may hold its own closer. A closer therefore ends it only where
    the next parameter or the end of the call follows. Whether it has run on, because a marker was
    lost, is judged at the end of the call.
    """

    def __init__(self, form: CallFormat, parameters: Parameters, patterns: Patterns) -> None:
        symbols, string = patterns.symbols, parameters.string
        own_quote = symbols.encode(parameters.quote) if parameters.has_own_quote else None
        self._literals = LiteralReader(symbols.spell, own_quote, is_python=parameters.quote == "'")
        self._is_typed = string not in parameters.others
        self._judge: QuotedStrings | TaggedStrings | None = None
        if string and string.opener.endswith(string.closer):
            self._judge = QuotedStrings(parameters, patterns)
        elif string:
            self._judge = TaggedStrings(form, parameters, patterns)

        def key(lead: str, value: Markers) -> str:
            return LAYOUT + patterns.opener(lead + parameters.key + value.opener)

        def keys(lead: str) -> str:
            typed = [f"(?P<string>{key(lead, string)})"] if string else []
            end = "" if parameters.key != KEY else VALUE_AHEAD
            return any_of([*typed, *(key(lead, value) + end for value in parameters.others)])

        next_call, call_end = _after_parameters(form, patterns)
        last_comma = f"(?:{LAYOUT},)?" if "," in parameters.between else ""
        call_end = last_comma + call_end
        if string and isinstance(self._judge, TaggedStrings):
            # No call ends where the rest of a parameter follows.
            tags = [each for each in (string.opener, string.closer) if TAG.match(each.strip())]
            call_end += rf"(?![^<>]{{1,256}}+{any_of(map(patterns.marker, tags))})"
        follow = f"(?={keys(parameters.between)}|(?P<last>{call_end}|{LAYOUT}{END}))"
        string_end = closed = patterns.closer(string.closer) + follow if string else "(*FAIL)"
        # A model may leave out the last closing tag. Only a quote can show a string's end.
        if isinstance(self._judge, TaggedStrings) and form.closer.strip():
            ends_reply = patterns.closer(parameters.after + form.closer) + LAYOUT + STOPPED
            string_end = f"(?:{closed}|(?={ends_reply}))"

        self.start = ahead(f"{keys('')}|{call_end}")
        """A pattern for what may come right after a call's head."""
        self._first_key, self._next_key = Pattern(keys("")), Pattern(keys(parameters.between))
        self._call_end = Pattern(f"{last_comma}(?={call_end})")
        self._string_end = Pattern(string_end)
        self._string_end_or_call = Pattern(f"(?={next_call})|{closed}")
        self._scalar = Pattern(rf"{LAYOUT}(?:{SCALAR}|[0-9]{{1,64}}+){LAYOUT}{string_end}")
        closers = (patterns.after_layout(value.closer) for value in parameters.others)
        self._other_end = Pattern(any_of(closers))

    def read(
        self, scanner: Scanner, schema: dict[str, Any] | None, functions: set[str], write: Write
    ) -> Reading[None]:
        """Read all parameters of a call of one of `functions`, and stop before what ends it."""
        write("{")
        listed = listed_keys(schema)
        texts: dict[str, str] = {}
        while found := (yield from scanner.take(self._next_key if texts else self._first_key)):
            key = found["key"]
            if key in texts or (key not in listed and is_doubtful_key(key)):
                raise Malformed
            write(f'{", " if texts else ""}"{self._literals.escaped(key)}": ')
            if not self._is_typed:
                texts[key] = yield from self._untyped(scanner, allowed_for(schema, key), write)
            elif found.groupdict().get("string"):
                texts[key] = yield from self._string(scanner, write)
            else:
                texts[key] = yield from self._other(scanner, write)
        if not (yield from scanner.take(self._call_end)):
            raise Malformed
        absent = tuple(listed - texts.keys())
        neighbours = Neighbours(absent, takes_any_key(schema), tuple(functions))
        for text in texts.values():
            if self._judge and self._judge.is_doubtful(text, neighbours):
                raise Malformed
        write("}")

    # Each reader of a value returns the text that stood without escapes, if any did.

    def _untyped(self, scanner: Scanner, allowed: Allowed, write: Write) -> Reading[str]:
        """Read a value whose markers do not say its type. It streams once its type is sure."""
        types = allowed.types
        bracket = yield from scanner.peek(_BRACKET)
        may_nest = bracket and ("array" if bracket["array"] else "object") in types
        if "string" not in types and may_nest:
            return (yield from self._other(scanner, write))
        if "string" in types and not (may_nest or (yield from scanner.peek(self._scalar))):
            return (yield from self._string(scanner, write))
        pieces: list[str] = []
        yield from self._raw_text(scanner, pieces.append)
        text = "".join(pieces)
        literal = None if text in allowed.constants else self._as_other(text, types)
        if not literal and "string" not in types and _STRUCTURE.search(text):
            raise Malformed
        write(literal or f'"{self._literals.escaped(text)}"')
        return text

    def _as_other(self, text: str, types: frozenset[str]) -> str | None:
        """Return a whole value as JSON, or None if it is to be a string."""
        if "string" not in types:
            return self._literals.as_json(_LEADING_ZEROS.sub(r"\1", text))
        if not (literal := self._literals.as_json(text)):
            return None
        kind = {"[": "array", "{": "object"}.get(literal[0])
        kind = kind or (
            "integer" if literal.lstrip("-").isdigit() else type_of(json.loads(literal))
        )
        return literal if kind in types - {"string"} else None

    def _other(self, scanner: Scanner, write: Write) -> Reading[str]:
        yield from self._literals.read(scanner, write)
        yield from scanner.expect(self._other_end)
        return ""

    def _string(self, scanner: Scanner, write: Write) -> Reading[str]:
        pieces: list[str] = []

        def write_text(text: str) -> None:
            pieces.append(text)
            write(self._literals.escaped(text))

        write('"')
        yield from self._raw_text(scanner, write_text)
        write('"')
        return "".join(pieces)

    def _raw_text(self, scanner: Scanner, write: Write) -> Reading[None]:
        """Pass on a value's text up to its closer.

        Where the call seems to end, it does only if no such end comes again before the next call.
        """
        last = ""

        def write_text(text: str) -> None:
            nonlocal last
            last = text[-1]
            write(text)

        end = yield from scanner.until(self._string_end, write_text)
        # Without its closer, a space or a tag at a value's end may be the format's.
        if not end or (not end[0] and (last.isspace() or last == ">")):
            raise Malformed
        while end["last"] is not None:
            after: list[str] = []
            later = yield from scanner.until(self._string_end_or_call, after.append)
            if not (later and later[0]):
                scanner.put_back("".join(after))
                return
            write(end[0] + "".join(after))
            end = later


def _after_parameters(form: CallFormat, patterns: Patterns) -> tuple[str, str]:
    """Return a pattern for the start of a further call, and one for whatever ends this call."""
    next_in_list = [patterns.after_layout(between + form.head) for between in form.betweens]
    after_text = [patterns.after_layout(form.opener + form.head)] if form.follows_text else []
    ends = [f"{patterns.beginning(form.closer)}{LAYOUT}{STOPPED}", *next_in_list]
    if form.closer.strip():
        ends.append(patterns.marker(form.closer))
    if form.between:
        ends.append(patterns.shared(form.closer, form.between) + r'(?![\w\[{"])')
    return any_of(after_text + next_in_list), LAYOUT + any_of(ends)
