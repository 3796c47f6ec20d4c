"""HTTP to the remote server, with every failure sorted by what the engine should do about it."""

import contextlib
import functools
import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import aiohttp

from corral.client.sse import EventReader
from corral.errors import SetupError, first_line
from corral.settings import REMOTE_KEY_VARIABLE, json_or_text

# vLLM closes a connection that has been idle for five seconds.
_IDLE_SECONDS = 2
_CONNECT_SECONDS = 10


class ServerError(Exception):
    """The server did not do what was asked. The message is for the log, not for clients."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, or None if no whole reply came."""

    @property
    def is_refusal(self) -> bool:
        """Whether the server found fault with the request itself."""
        return self.status in (400, 413, 422)


class Client:
    """Sends JSON to one server. It follows no redirect, and reads no proxy variable."""

    def __init__(self, url: str, key: str, silent_seconds: float) -> None:
        self.url = url
        self.key = key
        self.reuses_connections = False
        """Off unless the server is known to allow it: llama.cpp closes them unannounced."""
        self.progress = 0
        """Counts the replies to posts, and the parts of streams."""
        self._silent_seconds = silent_seconds

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made at first use, because it needs the running event loop."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(
                sock_connect=_CONNECT_SECONDS, sock_read=self._silent_seconds
            ),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def get_text(self, path: str) -> str:
        async with self._request("GET", path) as response:
            return await response.text(errors="replace")

    async def get(self, path: str) -> Any:
        async with self._request("GET", path) as response:
            return json.loads(await response.read())

    async def post(self, path: str, body: dict[str, Any]) -> Any:
        async with self._request("POST", path, body) as response:
            reply = json.loads(await response.read())
        self.progress += 1
        return reply

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        """Post a request and yield its events. Closing the generator cancels the request."""
        reader = EventReader()
        async with self._request("POST", path, body) as response:
            async for received in response.content.iter_any():
                for event in reader.feed(received):
                    self.progress += 1
                    if "error" in event:
                        raise self._error(path, event)
                    yield event

    def key_error(self) -> SetupError:
        """Return the error for a server that does not let this client in."""
        if self.key:
            return SetupError(f"The server at {self.url} refuses the key in {REMOTE_KEY_VARIABLE}.")
        return SetupError(f"The server at {self.url} needs a key. Put it in {REMOTE_KEY_VARIABLE}.")

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {} if self.reuses_connections else {"connection": "close"}
        if self.key:
            headers["authorization"] = f"Bearer {self.key}"
        try:
            async with self._session.request(
                method, self.url + path, json=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    text = await response.text(errors="replace")
                    raise self._error(path, json_or_text(text), response.status)
                yield response
        except aiohttp.ClientSSLError as error:
            raise SetupError(f"No TLS connection to {self.url}: {first_line(error)}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ServerError(first_line(error)) from None
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise ServerError(f"{path} did not answer with JSON", 200) from None

    def _error(self, path: str, reply: Any, status: int | None = None) -> ServerError:
        """Return the error that a reply or an event describes."""
        detail = reply.get("error", reply) if isinstance(reply, dict) else reply
        if isinstance(detail, dict):
            status, detail = status or detail.get("code"), detail.get("message", "")
        message = first_line(str(detail).strip() or "no reason given")
        if self.key:
            message = message.replace(self.key, "(the key)")
        return ServerError(f"{path} answered {status}: {message[:300]}", status)
