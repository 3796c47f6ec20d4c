"""How models write tool calls. A format is data: prompts, grammars and the parser all read it."""

import json
import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """The text that a model writes around its tool calls.

    Calls are `opener before CALL between CALL after closer`, and each CALL is a JSON object.
    """

    name: str
    sign: str
    """A pattern that shows this format in a template's rendering of a call."""
    opener: str = ""
    """The marker that starts calls. Without one, only the very start of an answer can be a call."""
    before: str = ""
    between: str = ""
    """The text between two calls. Without it, the model makes one call at a time."""
    after: str = ""
    closer: str = ""
    arguments_key: str = "arguments"

    def spell(self, calls: list[tuple[str, Any]]) -> str:
        """Return the text of calls, each a name and its arguments, in this format."""
        bodies = (
            json.dumps({"name": n, self.arguments_key: a}, ensure_ascii=False) for n, a in calls
        )
        return (
            self.opener
            + self.before
            + (self.between or "\n").join(bodies)
            + self.after
            + self.closer
        )


HERMES = ToolFormat(
    name="hermes",
    sign=r'<tool_call>\s*\{"name"',
    opener="<tool_call>",
    before="\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n",
    closer="</tool_call>",
)
_MISTRAL = ToolFormat(
    name="mistral",
    sign=r"\[TOOL_CALLS\]\s*\[\{",
    opener="[TOOL_CALLS]",
    before="[",
    between=", ",
    after="]",
)
_LLAMA = ToolFormat(
    name="llama-3", sign=r'\{"name": "\w+", "parameters"', arguments_key="parameters"
)

TOOL_FORMATS = {form.name: form for form in (HERMES, _MISTRAL, _LLAMA)}


def recognise(sample_call: str) -> ToolFormat | None:
    """Return the format of a call that a template has rendered, or None if it is unknown."""
    return next((form for form in TOOL_FORMATS.values() if re.search(form.sign, sample_call)), None)
