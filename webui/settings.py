"""Turns a conversation's settings, as they were typed, into a request."""

import math
from typing import Any, Literal

from pydantic import BaseModel

from corral.errors import InvalidRequest, quote
from corral.webui.errors import LABELS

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
        return [{"role": "system", "content": self.system}] * bool(self.system) + messages

    def request_fields(self) -> dict[str, Any]:
        """Return the fields for sampling and for the constraint."""
        fields: dict[str, Any] = {
            name: _read_number(typed, name)
            for name in _EXAMPLES
            if (typed := getattr(self, name)).strip()
        }
        if self.output == "text":
            return fields
        if not self.constraint.strip():
            label = LABELS[f"structured_outputs.{self.output}"]
            raise InvalidRequest(f"{label} is empty. Fill it in, or set Output to free text.")
        choices = [line.strip() for line in lines_in(self.constraint)]
        constraint = choices if self.output == "choice" else self.constraint
        return fields | {"structured_outputs": {self.output: constraint}}


def lines_in(text: str) -> list[str]:
    """Return the lines that are not blank."""
    return [line for line in text.split("\n") if line.strip()]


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
