"""Finds how a conversation begins, in any dialect. That decides its model behind a route."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

# A raw prompt grows at its end, so only its start stays the same.
_PROMPT_LENGTH = 256
_TEXT_LENGTH = 2**16


class Turn(Protocol):
    @property
    def role(self) -> str | None: ...

    @property
    def content(self) -> str | Sequence[Any] | None: ...


def opening_of(given: str | Iterable[Turn]) -> str:
    """Return a raw prompt's start, or the text of what the user says before the first answer.

    The system prompt is left out, because many have the time in them.
    """
    if isinstance(given, str):
        return given[:_PROMPT_LENGTH]
    texts: list[str] = []
    for turn in given:
        if turn.role == "user":
            texts += [text[:_TEXT_LENGTH] for text in _texts(turn.content)]
        elif texts and turn.role not in ("system", "developer"):
            break
    return "".join(texts)


def _texts(content: str | Sequence[Any] | None) -> list[str]:
    if isinstance(content, str):
        return [content]
    parts: Iterable[Any] = content or []
    return [part.text or "" for part in parts]
