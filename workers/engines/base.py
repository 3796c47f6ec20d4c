"""The interface between a worker and its engine, and helpers that all engines use."""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

import msgspec

from corral.errors import SetupError
from corral.protocol.profile import UNSTATED_CONTEXT, Profile
from corral.protocol.wire import Load, Output, Submit
from corral.settings import json_or_text

if TYPE_CHECKING:
    from torch import Tensor

Arguments = TypeVar("Arguments", bound=msgspec.Struct)


class Engine(Protocol):
    """Runs a model for a worker.

    All methods are called on the event loop, and must not block it.
    """

    name: str
    context_length: int
    vocab_size: int
    cache_tokens: int
    features: tuple[str, ...]
    """Names from `corral.protocol.features`."""

    @property
    def load(self) -> Load: ...

    @property
    def is_full(self) -> bool:
        """Whether a waiting sequence cannot start until a running one leaves."""

    def check(self) -> None:
        """Raise what `start` would, as far as that is known without loading weights. May block."""

    async def start(self) -> None:
        """Load the model. The attributes are final after this."""

    def close(self) -> None:
        """End whatever the engine started outside this process."""

    def submit(self, submit: Submit) -> None: ...

    def cancel(self, submit_id: int) -> None:
        """End the sequence soon, with the finish `cancelled`, unless it has ended."""

    def steps(self) -> AsyncIterator[list[Output]]:
        """Yield each step's outputs, without end. Raise if the engine dies."""


@runtime_checkable
class ExternalEngine(Protocol):
    """An engine whose model runs in a server that can go away and come back."""

    quantization: str
    """How far the server's weights are rounded, which no revision can cover. It may be ""."""

    async def wait_until_lost(self) -> None:
        """Return when the server has died or hangs. All sequences have ended by then."""

    async def rejoin(self) -> None:
        """Return when the server is back. The engine's attributes may have changed."""

    async def aclose(self) -> None:
        """Close the connections to the server."""


@runtime_checkable
class DownloadingEngine(Protocol):
    """An engine whose sequences may wait for a download, which is no hang."""

    @property
    def is_downloading(self) -> bool: ...


def parse_engine_args(pairs: list[str]) -> dict[str, Any]:
    """Parse KEY=VALUE pairs. Values are read as JSON where they can be, and else as text."""
    arguments = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (key and equals):
            raise SetupError(f"--engine-arg {pair} is not of the form KEY=VALUE.")
        value = json_or_text({"True": "true", "False": "false", "None": "null"}.get(text, text))
        arguments[key.lstrip("-").replace("-", "_")] = value
    return arguments


def convert_engine_args(
    values: dict[str, Any], kind: type[Arguments], engine: str, only: tuple[str, ...] = ()
) -> Arguments:
    """Return parsed values as a `kind`. Refuse keys that it lacks, or that are not in `only`."""
    known = only or kind.__struct_fields__
    if unknown := [key for key in values if key not in known]:
        raise SetupError(
            f"The {engine} engine has no --engine-arg {unknown[0]}. It has {', '.join(known)}"
            f"{' for this kind of model' if only else ''}."
        )
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise SetupError(f"--engine-arg: {str(error).replace('$.', '')}.") from None


def embedding_output(submit_id: int, vector: "Tensor") -> Output:
    """Return the output that carries an embedding or a logit, or an error if it has overflowed."""
    if not vector.isfinite().all():
        problem = "The model's output is not numbers. If it runs in float16, try another --dtype."
        return Output(submit_id, finish="error", error=problem)
    return Output(submit_id, finish="stop", embedding=vector.float().numpy().tobytes())


def choose_context(profile: Profile, asked: int | None) -> int:
    """Return the context length to offer: the one asked for, or else the model's own.

    Refuse one that is longer than the model's.
    """
    own = profile.context_length
    if asked and own and asked > own:
        raise SetupError(f"--max-context {asked} is more than the model's {own} tokens.")
    return asked or own or UNSTATED_CONTEXT
