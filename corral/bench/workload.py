"""What the simulated users ask, and how often."""

import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Workload:
    model: str
    chats: int
    clients: int = 1
    """Each starts its next chat when the last one ends."""
    rate: float | None = None
    """Chats a second that start on time whatever the server does, in place of `clients`."""
    turns: int = 1
    prompt_words: int = 42
    max_tokens: int = 64
    seed: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    """Added to every request."""

    def questions(self) -> Iterator[list[str]]:
        """Each chat's user messages."""
        chance, turns = random.Random(self.seed), range(self.turns)
        _english()  # Now, and not in the first chat's time.
        return ([prose(self.prompt_words, chance) for _ in turns] for _ in range(self.chats))

    def body(self, messages: list[dict[str, str]]) -> dict[str, Any]:
        return {
            "model": self.model,
            "messages": messages,
            "max_tokens": self.max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self.fields,
        }


def prose(words: int, chance: random.Random | None = None) -> str:
    """Real English after a random number, so that no prefix cache has it."""
    chance, source = chance or random.Random(), _english()
    start = chance.randrange(len(source))
    rest = (source[at % len(source)] for at in range(start, start + words - 1))
    return " ".join([f"{chance.randrange(1000, 10_000)}.", *rest])


@functools.cache
def _english() -> list[str]:
    """The language reference, which comes with every Python."""
    from pydoc_data.topics import topics

    words = " ".join(topics.values()).split()
    return [word for word in words if word.rstrip(".,").isalpha()]
