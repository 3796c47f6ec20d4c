"""Sends requests to providers, and turns whatever goes wrong into an error of Corral's."""

import contextlib
import email.utils
import io
import logging
import math
import re
import time
from collections.abc import Iterator
from typing import Any

import aiohttp
from msgspec import DecodeError, json

from corral import __version__
from corral.client.gateway import proxy_for
from corral.errors import (
    ContextLengthExceeded,
    CorralError,
    InvalidRequest,
    Overloaded,
    ProviderBroken,
    ProviderFailed,
    ProviderUnreachable,
    SetupError,
    Unavailable,
)
from corral.gateway.fleet.hosted import Hosted
from corral.secret_values import secret_value

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 10
_MAX_ERROR_BYTES, _MAX_MESSAGE_LENGTH = 2**16, 1000
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|(prompt|input) is too long|input token count", re.IGNORECASE
)
# Gemini answers a wrong key with a 400.
_WRONG_KEY = re.compile(
    r"API[ _]key (not valid|expired)|valid API key|API_KEY_INVALID", re.IGNORECASE
)


class ProviderClient:
    """The connections to all providers."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None
        self.takes_completion_tokens: set[tuple[str, str]] = set()
        """The URLs and models that have refused `max_tokens`, and want its newer name."""

    def new_call(self, model: Hosted, max_bytes: int) -> "ProviderCall":
        if not self._session:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"user-agent": f"corral/{__version__}", "content-type": "application/json"},
            )
        return ProviderCall(self._session, model, max_bytes)

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()


class ProviderCall:
    """One request to a provider. Of the client's own request, it sends no header."""

    def __init__(self, session: aiohttp.ClientSession, model: Hosted, max_bytes: int) -> None:
        self._session = session
        self._name, self._provider = model.name, model.entry.provider
        self._unread_bytes = max_bytes
        self._response: aiohttp.ClientResponse | None = None
        try:
            self._key = secret_value(self._provider.key or "").strip()
        except SetupError as error:
            log.error("%s", error)
            raise self.failure("needs a key that this gateway was not given") from None

    @property
    def is_json(self) -> bool:
        """Whether the reply is one body, even if a stream was asked for."""
        return self._response is not None and self._response.content_type == "application/json"

    async def send(self, path: str, body: bytes) -> None:
        """Post a body, and return when the reply begins. Raise if that is a refusal."""
        with self._explaining_failures("did not answer"):
            try:
                response = await self._post(path, body)
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientConnectionResetError):
                response = await self._post(path, body)  # It has closed an idle connection.
            self._response = response
            if response.status == 200:
                return
            content = bytearray()
            while len(content) < _MAX_ERROR_BYTES and (more := await response.content.readany()):
                content += more
        self.close()
        try:
            reply = json.decode(content)
        except (DecodeError, RecursionError):
            reply = {}
        error = self.refusal(response.status, reply)
        error.retry_after = _seconds_in(response.headers.get("retry-after")) or error.retry_after
        raise error

    async def receive(self) -> bytes:
        """Return the next bytes of the reply, or none at its end."""
        assert self._response
        with self._explaining_failures("broke off its answer"):
            received = await self._response.content.readany()
        self._unread_bytes -= len(received)
        if self._unread_bytes < 0:
            raise self.failure("sent more than any answer can hold")
        return received

    async def receive_all(self) -> bytes:
        parts = []
        while received := await self.receive():
            parts.append(received)
        return b"".join(parts)

    def close(self) -> None:
        """End the call, which stops the provider's work."""
        if self._response:
            self._response.close()

    def failure(self, problem: str) -> ProviderFailed:
        return ProviderFailed(f"The provider of {self._name} {problem}.")

    def refusal(self, status: int, reply: Any) -> CorralError:
        """Return the error for a provider's status and body, or for an error in its stream."""
        code, message = _explanation(reply)
        if self._key:
            message = message.replace(self._key, "…")
        if status == 401 or _WRONG_KEY.search(message):
            # Its message may quote a part of the key. A 401 would blame the client's own.
            return self.failure("refused the key that is in the cluster file")
        said = f"The provider of {self._name} answered {status}"
        said += f": {message[:_MAX_MESSAGE_LENGTH]}" if message else "."
        if status in (400, 413, 422):
            is_too_long = _TOO_LONG.search(f"{code} {message}")
            return ContextLengthExceeded(said) if is_too_long else InvalidRequest(said)
        if status == 429:
            return Overloaded(said)
        if status in (503, 529):
            return Unavailable(said)
        return ProviderBroken(said) if status >= 500 else ProviderFailed(said)

    async def _post(self, path: str, body: bytes) -> aiohttp.ClientResponse:
        url = self._provider.url.rstrip("/") + path
        return await self._session.post(
            url,
            data=io.BytesIO(body),
            headers={"authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=aiohttp.ClientTimeout(
                connect=_CONNECT_SECONDS, sock_read=self._provider.timeout
            ),
            proxy=proxy_for(url),
            allow_redirects=False,  # The prompt goes where the file says, and nowhere else.
        )

    @contextlib.contextmanager
    def _explaining_failures(self, problem: str) -> Iterator[None]:
        try:
            yield
        except aiohttp.SocketTimeoutError:
            seconds = self._provider.timeout
            raise self.failure(f"was silent for {seconds:g} seconds, its timeout") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise ProviderUnreachable(
                f"The provider of {self._name} could not be reached ({type(error).__name__})."
            ) from None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            # Only the type, because a library's message may hold the request's headers.
            raise self.failure(f"{problem} ({type(error).__name__})") from None


def _explanation(reply: Any) -> tuple[str, str]:
    """Return an error's code and message, from any of the shapes that providers give it."""
    if isinstance(reply, list) and reply:  # Gemini's.
        reply = reply[0]
    error = reply.get("error", reply) if isinstance(reply, dict) else {}
    if not isinstance(error, dict):
        return "", str(error)
    message = str(error.get("message") or "")
    metadata = error.get("metadata")
    if isinstance(metadata, dict) and metadata.get("raw"):  # Where OpenRouter has the cause.
        message += f": {metadata['raw']}"
    return f"{error.get('code')} {error.get('type')}", message


def _seconds_in(retry_after: str | None) -> int | None:
    """Return the seconds of a Retry-After header, which is a number or a date."""
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        return max(math.ceil(float(retry_after or "")), 1)
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        moment = email.utils.parsedate_to_datetime(retry_after or "")
        return max(math.ceil(moment.timestamp() - time.time()), 1)
    return None
