"""What a worker needs of the thing that runs its model."""

import json
from collections.abc import AsyncIterator
from typing import Any, Protocol

from corral.errors import SetupError
from corral.protocol.profile import UNSTATED_CONTEXT, Profile
from corral.protocol.wire import Load, Output, Submit


class Engine(Protocol):
    """All methods are called on the event loop, and must not block it."""

    name: str
    context_length: int
    vocab_size: int
    cache_tokens: int

    @property
    def load(self) -> Load: ...

    async def start(self) -> None:
        """Load the model. The attributes are final after this."""

    def close(self) -> None:
        """End whatever it started outside this process."""

    def submit(self, submit: Submit) -> None: ...

    def cancel(self, submit_id: int) -> None:
        """End the sequence soon, with the finish `cancelled`, unless it has ended."""

    def steps(self) -> AsyncIterator[list[Output]]:
        """Each step's outputs, for ever. Raises if the engine dies."""


def parse_engine_args(pairs: list[str]) -> dict[str, Any]:
    """Values are JSON where they can be, and text otherwise."""
    arguments = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (key and equals):
            raise SetupError(f"--engine-arg {pair} is not of the form KEY=VALUE.")
        try:
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            value = text
        arguments[key.lstrip("-").replace("-", "_")] = value
    return arguments


def choose_context(profile: Profile, asked: int | None) -> int:
    """The context to offer: the one asked for, which the model must have, or the model's own."""
    own = profile.context_length
    if asked and own and asked > own:
        raise SetupError(f"--max-context {asked} is more than the model's {own} tokens.")
    return asked or own or UNSTATED_CONTEXT
