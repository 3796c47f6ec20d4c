"""The remote engine's settings: its URL, its key and its `--engine-arg`s."""

import os
from typing import Annotated
from urllib.parse import urlsplit

import msgspec

from corral.errors import SetupError
from corral.settings import REMOTE_KEY_VARIABLE, WorkerSettings, flag_name, flat_values
from corral.workers.engines.base import convert_engine_args, parse_engine_args

_USED_FLAGS = {"engine", "remote_url", "max_context", "engine_arg"}


class RemoteArguments(msgspec.Struct, frozen=True):
    """The values of `--engine-arg`."""

    model: str | None = None
    """Which of the server's models to use."""
    max_num_seqs: Annotated[int, msgspec.Meta(ge=1)] | None = None
    """Sequences that are at the server at once."""
    server_seeds: bool = False
    """Accept seeds, though the server draws other numbers for them than Corral does."""
    shared_context: bool | None = None
    """Whether a llama.cpp server's slots share one context. By default, four slots do."""
    health_seconds: Annotated[float, msgspec.Meta(gt=0)] = 6
    """How long the server may take to answer a health check."""
    stall_seconds: Annotated[float, msgspec.Meta(gt=0)] = 600
    """How long a healthy server may have work and give no token."""


def read_options(settings: WorkerSettings) -> tuple[str, str, RemoteArguments]:
    """Return the URL, the key and the arguments. Refuse the flags that would be ignored."""
    given = flat_values(settings.engine) | flat_values(settings.adapters)
    if unused := [name for name, value in given.items() if value != [] and name not in _USED_FLAGS]:
        raise SetupError(
            f"The remote engine takes no {', '.join(map(flag_name, unused))}: "
            "its server loads and runs the model."
        )
    url = _root(settings.engine.remote_url or "")
    return url, _key(), _arguments(settings.engine.engine_arg)


def _root(url: str) -> str:
    # The URL is logged, so one that may hold a secret is refused without being repeated.
    if "@" in url or "?" in url:
        raise SetupError(
            f"--remote-url takes no user, password or query. Put the key in {REMOTE_KEY_VARIABLE}."
        )
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "#" in url:
        raise SetupError(f"--remote-url {url} is not a URL such as http://127.0.0.1:8080.")
    return url.rstrip("/").removesuffix("/v1")


def _key() -> str:
    key = os.environ.get(REMOTE_KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise SetupError(f"{REMOTE_KEY_VARIABLE} holds a character that no HTTP header can.")
    return key


def _arguments(pairs: list[str]) -> RemoteArguments:
    values = parse_engine_args(pairs)
    if isinstance(values.get("model"), int | float):
        values["model"] = str(values["model"])
    return convert_engine_args(values, RemoteArguments, "remote")
