"""Turns a conversation's settings, as they were typed, into a request."""

import math
from typing import Any, Literal

from pydantic import BaseModel

from corral.errors import InvalidRequest, quote
from corral.webui.errors import LABELS
from corral.webui.typed import lines_in, regex_in, trimmed

_EXAMPLES = {"temperature": 0.7, "top_p": 0.9, "max_tokens": 2000}


class Settings(BaseModel):
    """The fields of `static/settings.js`. An empty one leaves the choice to the model."""

    system: str = ""
    temperature: str = ""
    top_p: str = ""
    max_tokens: str = ""
    output: Literal["text", "choice", "regex", "json"] = "text"
    constraint: str = ""

    def with_system(self, messages: list[Any]) -> list[Any]:
        if not trimmed(self.system):  # A blank one would replace the model's own.
            return messages
        return [{"role": "system", "content": self.system}, *messages]

    def request_fields(self) -> dict[str, Any]:
        """Return the fields for sampling and for the constraint."""
        fields: dict[str, Any] = {}
        for name in _EXAMPLES:
            typed = trimmed(getattr(self, name))
            if typed:
                fields[name] = _read_number(typed, name)
        if self.output == "text":
            return fields
        if not trimmed(self.constraint):
            label = LABELS[f"structured_outputs.{self.output}"]
            raise InvalidRequest(f"{label} is empty. Fill it in, or set Output to free text.")
        return fields | {"structured_outputs": {self.output: self._constraint()}}

    def _constraint(self) -> str | list[str]:
        if self.output == "choice":
            return [trimmed(line) for line in lines_in(self.constraint)]
        if self.output == "regex":
            return regex_in(self.constraint)
        return trimmed(self.constraint)


def _read_number(typed: str, name: str) -> float:
    """Return the number in a field. A number field would silently take a typo for no value."""
    try:
        number = float(typed)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InvalidRequest(
            f"{LABELS[name]} should be a number such as {_EXAMPLES[name]}; it is {quote(typed)}."
        )
    return int(number) if number.is_integer() else number
