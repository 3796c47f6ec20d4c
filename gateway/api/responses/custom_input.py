"""Takes a custom tool's text out of its function's arguments, as they are generated."""

import json
import re

from corral.gateway.api.responses.tools import INPUT_KEY

_OPENING = re.compile(rf'\s*\{{\s*"{INPUT_KEY}"\s*:\s*"')
# The two escapes of a surrogate pair count as one.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\[^u]|\\ud[89ab]..\\u....|\\u(?!d[89ab])....)*+', re.IGNORECASE
)


class InputDecoder:
    """Decodes the string in `{"input": "..."}`, with the same result for any split."""

    def __init__(self) -> None:
        self._held = ""
        self._is_in_string = False

    def feed(self, arguments: str) -> str:
        """Return the text that more of the arguments add."""
        self._held += arguments
        if not self._is_in_string:
            if not (opening := _OPENING.match(self._held)):
                return ""
            self._held, self._is_in_string = self._held[opening.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"')
        return text

    def flush(self) -> str:
        """Return the arguments as they are, if they have another shape, so that nothing is lost."""
        held, self._held = self._held, ""
        return "" if self._is_in_string else held
