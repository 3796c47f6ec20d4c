"""Fills a prompt template with a record's fields."""

import re
from typing import Any

from corral.errors import quote
from corral.records import Record, RecordError
from corral.records.columns import list_columns, matching_columns
from corral.records.exact_json import to_json

# What begins with a quote is JSON, such as {"a": 1}, and not a name.
_NAME = r"""[ \t]*([^\s{}"'][^{}\n]*)"""
_PLACEHOLDER = re.compile(rf"\\(\{{+|\}})|\{{\{{{_NAME}\}}\}}|\{{{_NAME}\}}")


class PromptTemplate:
    r"""A text in which `{column}` and `{{ column }}` stand for fields, and `\{` for a brace."""

    def __init__(self, text: str) -> None:
        self._text = text
        names = (_name_in(match) for match in _PLACEHOLDER.finditer(text))
        self.columns = list(dict.fromkeys(filter(None, names)))

    def fill(self, record: Record) -> str:
        """Return the text for one record. A field that it lacks is left empty."""

        def replacement(match: re.Match[str]) -> str:
            return match[1] or field_text(record, _name_in(match))

        return _PLACEHOLDER.sub(replacement, self._text)


def as_text(value: Any) -> str:
    """Return a string as it is, null as nothing, and any other value as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    return to_json(value)


def field_text(record: Record, name: str) -> str:
    """Return the text that stands for `{name}` in a record's prompt."""
    found = matching_columns(name, record.fields)
    if len(found) > 1:
        raise RecordError.at(
            record.line,
            f"{quote(name)} could be any of {list_columns(found)}. Spell it as one of them.",
        )
    return as_text(record.fields[found[0]]) if found else ""


def _name_in(match: re.Match[str]) -> str:
    return (match[2] or match[3] or "").strip()
