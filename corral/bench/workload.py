"""What the simulated users ask, and how often."""

import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Workload:
    """The chats of a load test: how many there are, how long, and when they start."""

    model: str
    chats: int
    clients: int = 1
    """Chats that run at once. Each client starts its next chat when its last one ends."""
    rate: float | None = None
    """Chats a second that start on time whatever the server does, in place of `clients`."""
    turns: int = 1
    prompt_words: int = 42
    max_tokens: int = 64
    seed: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    """Added to every request."""

    def questions(self) -> Iterator[list[str]]:
        """Return an iterator over the chats, each as the list of its user messages."""
        rng, turns = random.Random(self.seed), range(self.turns)
        _english_words()  # Load the words now, so that the first chat's time does not include it.
        return ([prose(self.prompt_words, rng) for _ in turns] for _ in range(self.chats))

    def body(self, messages: list[dict[str, str]]) -> dict[str, Any]:
        """Return the body of a streamed chat request for these messages."""
        return {
            "model": self.model,
            "messages": messages,
            "max_tokens": self.max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self.fields,
        }


def prose(words: int, rng: random.Random | None = None) -> str:
    """Return English text that starts with a random number, so that no prefix cache has it."""
    rng, source = rng or random.Random(), _english_words()
    start = rng.randrange(len(source))
    rest = (source[at % len(source)] for at in range(start, start + words - 1))
    return " ".join([f"{rng.randrange(1000, 10_000)}.", *rest])


@functools.cache
def _english_words() -> list[str]:
    """Return the words of the language reference, which comes with every Python."""
    from pydoc_data.topics import topics

    words = " ".join(topics.values()).split()
    return [word for word in words if word.rstrip(".,").isalpha()]
