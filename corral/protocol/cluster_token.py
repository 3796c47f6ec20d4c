"""The secret that controllers, workers and gateways show each other."""

import contextlib
import logging
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

import platformdirs

from corral.secret_values import secret_value

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "CORRAL_CLUSTER_TOKEN"

MONITOR_VARIABLE = "CORRAL_MONITOR_TOKEN"
"""Holds a monitor key with which a gateway's parent on Ray reads its status."""


def cluster_token() -> str | None:
    """Return the variable's token, or None if it is not set. An empty one is an error."""
    if TOKEN_VARIABLE not in os.environ:
        return None
    return secret_value(f"env:{TOKEN_VARIABLE}").strip()


def cluster_headers(token: str | None = None) -> dict[str, str]:
    """Return the headers that carry a token, by default the variable's, or none without one."""
    token = token or cluster_token()
    return {"authorization": f"Bearer {token}"} if token else {}


@contextlib.contextmanager
def own_token(port: int, *, is_port_fixed: bool) -> Iterator[None]:
    """Give this process and its children a token if none is set, for a controller on this port.

    The same user's other processes find it in a private file. For a fixed port the file stays,
    so that workers which were started by hand still belong after a restart.
    """
    if cluster_token():
        yield
        return
    path = _token_file(port)
    token = (is_port_fixed and _read(path)) or secrets.token_urlsafe(32)
    os.environ[TOKEN_VARIABLE] = token
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        path.write_text(token)
    except OSError as error:
        log.info("Further workers can join only if %s is set: %s", TOKEN_VARIABLE, error)
    try:
        yield
    finally:
        if not is_port_fixed:
            with contextlib.suppress(OSError):
                path.unlink()


def adopt_token(controllers: Iterable[str]) -> None:
    """If no token is set, take that of this user's `corral serve` among these controllers."""
    if cluster_token():
        return
    for url in map(urlsplit, controllers):
        if url.port and url.hostname in ("127.0.0.1", "localhost", "::1"):
            token = _read(_token_file(url.port))
            if token:
                os.environ[TOKEN_VARIABLE] = token
                return


def _token_file(port: int) -> Path:
    return platformdirs.user_state_path("corral") / f"controller-{port}.token"


def _read(path: Path) -> str | None:
    try:
        return path.read_text().strip()
    except OSError:
        return None
