"""Works around a fault in how llguidance matches a pattern against a JSON string.

A set that holds every control character gets all short escapes, so `[^"]` would take a quote.
A set without NUL is escaped correctly, and no answer needs NUL.
"""

import functools
import re
from collections.abc import Iterator

from llguidance import regex_to_lark

from corral.gateway.constraints.probing import accepts

_BRACKET_OR_ESCAPE = re.compile(r"\\.|[\[\]]", re.DOTALL)


def safe_in_json(pattern: str) -> str:
    """Return a pattern in llguidance's dialect with NUL taken out of each set at fault."""
    return "".join(
        rf"[{piece}--\x00]" if is_set and _is_at_fault(piece) else piece
        for piece, is_set in _pieces(pattern)
    )


def _pieces(pattern: str) -> Iterator[tuple[str, bool]]:
    """Split a pattern around its outermost sets, and yield each piece with whether it is one."""
    start = depth = 0
    for token in _BRACKET_OR_ESCAPE.finditer(pattern):
        if token[0] == "[":
            if not depth:
                yield pattern[start : token.start()], False
                start = token.start()
            depth += 1
        elif token[0] == "]" and depth:
            depth -= 1
            if not depth:
                yield pattern[start : token.end()], True
                start = token.end()
    yield pattern[start:], False


@functools.lru_cache(maxsize=1024)
def _is_at_fault(chars: str) -> bool:
    grammar = f"start: /{regex_to_lark(chars, '')}+/"
    return accepts(grammar, "\x00\x1f") and not accepts(grammar, '"\\')
