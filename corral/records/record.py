"""Defines a record, and makes one from the fields of a row or an object."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from corral.errors import CorralError, quote
from corral.records.columns import column_key, list_columns
from corral.records.exact_json import to_json
from corral.records.sharegpt import from_sharegpt, wrap_tools

_STANDARD_NAMES = {
    **dict.fromkeys(("question", "questions", "instruction", "prompt", "query", "q"), "question"),
    **dict.fromkeys(("answer", "answers", "response", "completion", "output", "a"), "answer"),
    **dict.fromkeys(("messages", "conversations"), "messages"),
    **{
        name: name
        for name in ("system", "context", "input", "text", "tools", "questions_and_answers")
    },
}
_MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "from", "value"}
EXPECTED = "messages, question and answer, prompt, or text"


class RecordError(CorralError):
    """A file's records cannot be read or counted."""

    @classmethod
    def at(cls, line: int, problem: str) -> Self:
        return cls(f"line {line}: {problem}")


class UnknownColumn(RecordError):
    """A file has no column of a name that was asked for."""

    def __init__(self, name: str, columns: Iterable[str], advice: str = "") -> None:
        problem = f"no column is called {quote(name)}. It has: {list_columns(columns)}."
        super().__init__(f"{problem} {advice}".rstrip())
        self.name = name


@dataclass(frozen=True, slots=True)
class Record:
    """A raw prompt in `text`, a conversation in `messages`, or questions and answers in both."""

    line: int
    text: str | None = None
    messages: list[Any] | None = None
    tools: Any = None
    uncounted: tuple[str, ...] = ()
    """Fields that mean nothing to a model, such as an id."""
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """All that the file holds for this record, under the file's own names."""
    is_blank: bool = False
    """It is a row with nothing for a model, such as one of units or totals."""

    def as_input(self, *, plain: bool) -> Any:
        """Return the record as an input of `/tokenlen`.

        A finished conversation is counted as it would be trained on.
        """
        if self.messages is None or (plain and self.text is not None):
            return self.text
        finished = self.messages[-1].get("role") == "assistant"
        return {
            "messages": self.messages,
            "tools": self.tools,
            "add_generation_prompt": not finished,
        }

    def opening(self) -> str:
        """Return the record's first words, by which a person can find it."""
        asked = (m.get("content") for m in self.messages or () if m.get("role") == "user")
        text = self.text if self.text is not None else next(asked, "")
        words = " ".join(text[:1000].split()) if isinstance(text, str) else ""
        words = "".join(filter(str.isprintable, words))
        return words if len(words) <= 40 else f"{words[:39]}…"


@dataclass(frozen=True)
class Contents:
    """A file's records, and how it was laid out."""

    records: list[Record]
    delimiter: str = ""
    """That of a table in a text file."""
    is_table: bool = False


def standard_name(name: str) -> str | None:
    """Return the standard name of a field or column, such as `answer` for `Response`, or None."""
    return _STANDARD_NAMES.get(column_key(name))


def is_conversation(value: Any) -> bool:
    return _is_list_of_objects(value) and all("role" in message for message in value)


def without_repeats(pairs: list[tuple[str, Any]], line: int) -> dict[str, Any]:
    """Return the pairs as a dict, and refuse a key that is given twice.

    Parsers keep the last of two equal keys, and the first one's text would go uncounted.
    """
    unique: dict[str, Any] = {}
    for key, value in pairs:
        if key in unique:
            raise RecordError.at(
                line, f"the value that starts here has the key {quote(key)} twice."
            )
        unique[key] = value
    return unique


def _is_list_of_objects(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(each, dict) for each in value)


def own_fields(value: Any) -> dict[str, Any]:
    """Return a value's fields. A bare string is the field `text`, and a bare chat `messages`."""
    if isinstance(value, str):
        return {"text": value}
    if is_conversation(value):
        return {"messages": value}
    return value if isinstance(value, dict) else {}


def make_row(value: Any, line: int) -> Record:
    """Make a record that has only fields, whatever their names are."""
    if not (fields := own_fields(value)):
        raise RecordError.at(line, f"{quote(value)} is not a record. One is text, or has fields.")
    return Record(line, fields=fields)


def make_record(value: Any, line: int) -> Record:
    """Make a record from a string, a list of messages, or an object with known fields."""
    if isinstance(value, str):
        return Record(line, text=value, fields=own_fields(value))
    if is_conversation(value):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise RecordError.at(line, f"{quote(value)} is not a record. One has {EXPECTED}.")
    fields = _Fields(value.items(), line)
    if "messages" in fields:
        content = {"messages": _messages(fields), "tools": wrap_tools(fields.take_json("tools"))}
    elif fields.name_of("question") == "prompt" and not fields.has_any(
        "answer", "system", "context", "input"
    ):
        content = {"text": fields.take_text("question")}
    elif fields.has_any("question", "questions_and_answers") or (
        "input" in fields and "answer" in fields
    ):
        content = _questions_and_answers(fields)
    elif "text" in fields and "answer" not in fields:
        content = {"text": fields.take_text("text")}
    else:
        raise RecordError.at(line, f"a record has {EXPECTED}; this one has {quote(list(value))}.")
    return Record(line, **content, uncounted=fields.unused_names(), fields=value)


class _Fields:
    """A record's values under their standard names, whatever the file calls them."""

    def __init__(self, items: Iterable[tuple[str, Any]], line: int) -> None:
        self.line = line
        self._unknown: list[str] = []
        self._known: dict[str, tuple[str, Any]] = {}
        for name, value in items:
            if (meaning := standard_name(name)) is None:
                self._unknown.append(name)
            elif meaning in self._known:
                both = f"{quote(self._known[meaning][0])} and {quote(name)}"
                raise RecordError.at(line, f"{both} could each be the {meaning}. Rename one.")
            elif value is not None:
                self._known[meaning] = name, value

    def __contains__(self, meaning: str) -> bool:
        return meaning in self._known

    def has_any(self, *meanings: str) -> bool:
        return any(meaning in self for meaning in meanings)

    def name_of(self, meaning: str) -> str:
        return self._known.get(meaning, ("", None))[0].strip().casefold()

    def take_text(self, meaning: str) -> str:
        name, value = self._known.pop(meaning, ("", ""))
        if isinstance(value, list | dict):
            raise RecordError.at(self.line, f"{quote(name)} should be text; it is {quote(value)}.")
        return value if isinstance(value, str) else to_json(value)

    def take_json(self, meaning: str) -> Any:
        """Remove and return a value, parsing it if it is a string: a table's cells hold JSON."""
        _, value = self._known.pop(meaning, ("", None))
        try:
            return json.loads(value or "null") if isinstance(value, str) else value
        except ValueError as error:
            raise RecordError.at(self.line, f"{meaning} is not valid JSON: {error}.") from error

    def note_unused(self, names: Iterable[str]) -> None:
        """Note fields of nested objects that are not counted either."""
        self._unknown += names

    def unused_names(self) -> tuple[str, ...]:
        """Return the names of the fields that are unknown, or that nothing has taken."""
        return (*self._unknown, *(name for name, _ in self._known.values()))


def _messages(fields: _Fields) -> list[Any]:
    messages = fields.take_json("messages")
    if not _is_list_of_objects(messages):
        raise RecordError.at(
            fields.line, f"messages should be a list of messages; it is {quote(messages)}."
        )
    fields.note_unused(
        f"messages.{key}" for message in messages for key in message if key not in _MESSAGE_KEYS
    )
    system = fields.take_text("system")
    opening = [{"role": "system", "content": system}] if system else []
    try:
        return opening + from_sharegpt(messages)
    except ValueError as error:
        raise RecordError.at(fields.line, str(error)) from error


def _questions_and_answers(fields: _Fields) -> dict[str, Any]:
    """Return question-and-answer fields both as text and as messages.

    The context goes before the first question, in the same turn.
    """
    pairs = [fields]
    if "questions_and_answers" in fields:
        given = fields.take_json("questions_and_answers")
        if not _is_list_of_objects(given):
            raise RecordError.at(fields.line, "questions_and_answers should be a list of pairs.")
        pairs = [_Fields(pair.items(), getattr(pair, "line", fields.line)) for pair in given]
    turns = [("system", fields.take_text("system"))]
    context = fields.take_text("context")
    for pair in pairs:
        if not pair.has_any("question", "input") or (pair is not fields and "answer" not in pair):
            raise RecordError.at(pair.line, "a pair needs both a question and an answer.")
        asked = filter(None, (context, pair.take_text("question"), pair.take_text("input")))
        turns += [("user", "\n\n".join(asked)), ("assistant", pair.take_text("answer"))]
        context = ""
        if pair is not fields:
            fields.note_unused(f"questions_and_answers.{name}" for name in pair.unused_names())
    return {
        "text": "\n\n".join(text for _, text in turns if text),
        "messages": [
            {"role": role, "content": text} for role, text in turns if text or role == "user"
        ],
    }
