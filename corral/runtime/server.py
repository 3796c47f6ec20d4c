"""Opens a port and serves an ASGI app on it, the same way for every role."""

import asyncio
import contextlib
import errno
import ipaddress
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace

import uvicorn
from starlette.types import ASGIApp

from corral.errors import SetupError
from corral.protocol.cluster_token import TOKEN_VARIABLE, cluster_token
from corral.runtime.connection import HttpServer
from corral.settings import NO_KEYS_REMEDY, AccessSettings, ServerSettings

_LOOPBACK = ServerSettings()


class Stop(asyncio.Event):
    """An event that is set when the process should end."""

    immediate = False
    """Whether to stop without waiting for running answers, because a person pressed Ctrl-C."""

    def __init__(self) -> None:
        super().__init__()
        self.suspend_guards: list[Callable[[], contextlib.AbstractAsyncContextManager[None]]] = []
        """Blocks to be inside of while Ctrl-Z has the process suspended."""

    def grace(self, seconds: float) -> float:
        """Return how long running answers may go on: `seconds`, or 0 after Ctrl-C."""
        return 0 if self.immediate else seconds


@dataclass(frozen=True)
class Listener:
    """A listening socket, with the settings to serve it by."""

    socket: socket.socket
    settings: ServerSettings

    @property
    def url(self) -> str:
        return self._url(socket.gethostname())

    @property
    def local_url(self) -> str:
        """Its URL for processes on this machine, whose own name may not resolve."""
        return self._url("::1" if self.socket.family == socket.AF_INET6 else "127.0.0.1")

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    def with_own_name(self, access: AccessSettings) -> AccessSettings:
        """Return the settings with --host among the allowed hosts, if that is a name."""
        with contextlib.suppress(ValueError):
            ipaddress.ip_address(self.settings.host or "0.0.0.0")
            return access
        # With its port, because another program's pages may come from another port.
        own = f"{self.settings.host}:{self.socket.getsockname()[1]}"
        return replace(access, allowed_host=[*access.allowed_host, own])

    def _url(self, for_any_address: str) -> str:
        host, port = self.socket.getsockname()[:2]
        if ipaddress.ip_address(host).is_unspecified:
            host = for_any_address
        scheme = "https" if self.settings.tls_cert else "http"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def listen(
    port: int = 0,
    settings: ServerSettings = _LOOPBACK,
    prefix: str = "--",
    *,
    is_guarded: bool = False,
    remedy: str = NO_KEYS_REMEDY,
) -> Listener:
    """Open the port now, so that a clash shows before a model is loaded.

    Unless the server `is_guarded`, refuse all addresses but loopback. Errors name the flags for
    the host and the port with `prefix` before them.
    """
    listener = _open(port, settings, prefix)
    if not (is_guarded or listener.is_loopback):
        listener.socket.close()
        raise SetupError(
            f"{prefix}host {settings.host} would let anyone on the network in. {remedy}"
        )
    return listener


def _open(port: int, settings: ServerSettings, prefix: str) -> Listener:
    _check_tls(settings)
    host = settings.host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return Listener(socket.create_server((host, port), family=family, backlog=2048), settings)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"Port {port} on {host} is in use. Stop what holds it, "
                f"or pass another {prefix}port."
            ) from error
        raise SetupError(
            f"Cannot listen on {host}:{port}: {error.strerror}. "
            f"Check {prefix}host and {prefix}port."
        ) from error


def free_port() -> int:
    """Return a port that is free now, for a child process that cannot report its own."""
    with listen().socket as probe:
        return int(probe.getsockname()[1])


def listen_for_cluster(port: int, settings: ServerSettings, prefix: str = "--") -> Listener:
    """Listen as a controller or worker. Without a cluster token, refuse all but loopback."""
    remedy = f"Set {TOKEN_VARIABLE} to the same secret for the controller, workers and gateways."
    return listen(port, settings, prefix, is_guarded=bool(cluster_token()), remedy=remedy)


def _check_tls(settings: ServerSettings) -> None:
    if settings.tls_cert or settings.tls_key:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.tls_cert or "", settings.tls_key, password="")
        except OSError as error:
            raise SetupError(
                f"Cannot load --tls-cert and its key: {error.strerror}. "
                "Both must be PEM, without a password."
            ) from error


@contextlib.asynccontextmanager
async def serving(app: ASGIApp, listener: Listener, grace: int = 5) -> AsyncIterator[None]:
    """Serve `app` during the block; then give open requests `grace` seconds to end."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        # Longer than clients keep a connection, so none is closed under a request on its way.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=grace,
        ssl_certfile=listener.settings.tls_cert,
        ssl_keyfile=listener.settings.tls_key,
        ws_max_size=2**30,
        ws_per_message_deflate=False,
    )
    server = HttpServer(config, listener.settings)
    task = asyncio.create_task(server.serve([listener.socket]))
    try:
        yield
    finally:
        server.should_exit = True
        while not (await asyncio.wait([task], timeout=1))[0]:
            if not server.server_state.tasks:
                # Abort, or the server would wait for idle TLS clients to confirm the close.
                for connection in list(server.server_state.connections):
                    connection.transport.abort()
        task.result()
