"""Takes reasoning and tool calls out of a stream of text, with the same result for any split."""

import json
import secrets
from collections.abc import Collection

import msgspec

from corral.gateway.output.text import StopScanner
from corral.gateway.prompt.conversation import ToolCall
from corral.model.tool_formats import ToolFormat

THINK, END_THINK = "<think>", "</think>"


class ReasoningParser:
    """Splits a stream of text into reasoning and answer.

    Only a <think> at the very start opens reasoning. Later, it is a word like any other.
    """

    def __init__(self, *, opened: bool) -> None:
        self._state = "thinking" if opened else "undecided"
        self._held = ""
        self._end = StopScanner([END_THINK, f"\n{END_THINK}"])
        self._line_breaks_to_drop = int(opened)

    @property
    def has_begun(self) -> bool:
        return self._state == "thinking" or self.has_ended

    @property
    def has_ended(self) -> bool:
        return self._end.match is not None

    @property
    def is_done(self) -> bool:
        """Whether the parser would pass all further text through unchanged."""
        return self._state == "answering" and not self._line_breaks_to_drop

    def feed(self, text: str, *, final: bool) -> tuple[str, str]:
        """Return the new reasoning and the new text of the answer."""
        reasoning = ""
        if self._state == "undecided":
            text, self._held = self._held + text, ""
            if text.lstrip().startswith(THINK):
                self._state, text = "thinking", text.lstrip().removeprefix(THINK)
                self._line_breaks_to_drop = 1
            elif THINK.startswith(text.lstrip()) and not final:
                text, self._held = "", text
            else:
                self._state = "answering"
        if self._state == "thinking":
            reasoning, text = self._end.feed(self._trimmed(text)), self._end.after_match
            if self._end.match:
                self._state, self._line_breaks_to_drop = "answering", 2
            elif final:
                reasoning += self._end.flush()
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        """Drop the line breaks that follow a tag, since they belong to the tag."""
        while self._line_breaks_to_drop and text:
            if text[0] == "\n":
                text, self._line_breaks_to_drop = text[1:], self._line_breaks_to_drop - 1
            else:
                self._line_breaks_to_drop = 0
        return text


class _WrittenCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


class CallParser:
    """Splits a stream of text into plain text and tool calls.

    A call is reported once its JSON is whole. What only looked like one is delivered as text.
    Whitespace beside a call is layout, and is dropped.
    """

    def __init__(self, form: ToolFormat, names: Collection[str], *, after_text: bool) -> None:
        self._form = form
        self._names = names
        self._after_text = after_text and bool(form.opener)
        """Whether a call may follow text. In a constrained answer, the opener is only data."""
        self._held = ""
        self._in_text = False
        self._after_call = False

    def feed(self, text: str, *, final: bool) -> tuple[str, list[ToolCall]]:
        """Return the new text and the new calls."""
        may_close = final or "}" in text or "]" in text
        self._held += text
        content, calls = "", list[ToolCall]()
        while self._held:
            if self._in_text and not self._after_text:
                return content + self._take(len(self._held)), calls
            if self._after_call and not self._skip_closer(final):
                break
            start = self._next_opener(final)
            if plain := self._take(start):
                content, self._in_text = content + plain, True
                continue
            found = self._read_calls(may_close)
            if found:
                calls += found
                self._after_call = True
            elif found is None and not final:
                break
            else:
                length = len(self._held) - len(self._held.lstrip()) + 1
                content, self._in_text = content + self._take(length), True
        return content, calls

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _skip_closer(self, final: bool) -> bool:
        """Drop the marker that closes a call. Return False while it is unclear what follows."""
        closer = self._form.closer or ";"
        self._held = self._held.lstrip().removeprefix(closer).lstrip()
        if closer.startswith(self._held):
            if final and not self._form.opener.startswith(self._held):
                self._held = ""
            if not (final and self._held):
                return False
        self._after_call = False
        return True

    def _next_opener(self, final: bool) -> int:
        """Return how much of the held text is sure to be neither a call nor the space before it."""
        opener = self._form.opener or "{"
        start = self._held.find(opener)
        if start < 0:
            if final:
                return len(self._held)
            start = len(StopScanner([opener]).feed(self._held))
        return len(self._held[:start].rstrip())

    def _read_calls(self, may_close: bool) -> list[ToolCall] | None:
        """Take the calls that the held text starts with.

        Return an empty list if it starts with none, and None if more text is needed to tell.
        """
        text = self._held.lstrip()
        if not text.startswith(self._form.opener):
            return None
        text = text.removeprefix(self._form.opener).lstrip()
        if text[:1] not in "{[":
            return []
        try:
            if not may_close:
                return None
            end = json.JSONDecoder().raw_decode(text)[1]
        except (ValueError, RecursionError):
            return None
        try:
            written = msgspec.json.decode(text[:end], type=_WrittenCall | list[_WrittenCall])
            calls = [
                self._call(each) for each in (written if isinstance(written, list) else [written])
            ]
        except (ValueError, RecursionError):
            return []
        if calls:
            self._held = text[end:]
        return calls

    def _call(self, written: _WrittenCall) -> ToolCall:
        arguments = bytes(written.arguments or written.parameters).decode()
        if written.name not in self._names or not (arguments or self._form.opener):
            raise ValueError("not a call")
        if arguments.startswith('"'):  # Some models write the object as a string.
            arguments = msgspec.json.decode(arguments).strip()
        if arguments in ("", "null"):
            arguments = "{}"
        msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
        return ToolCall(f"call_{secrets.token_hex(12)}", written.name, arguments)
