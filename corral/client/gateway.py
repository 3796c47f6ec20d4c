"""Calls a gateway's routes, and reads its streams."""

import contextlib
import io
import json
import urllib.request
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from http import HTTPStatus
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

import aiohttp

from corral.client.errors import ConnectionBroken, Refused, StreamCut, UnexpectedReply, Unreachable
from corral.client.sse import EventReader
from corral.errors import CorralError, first_line

Body = dict[str, Any]
HeaderList = Sequence[tuple[str, str]]


class RawReply(NamedTuple):
    """A reply as the gateway sent it."""

    status: int
    headers: Sequence[tuple[bytes, bytes]]
    content: bytes


class GatewayClient:
    """A client of one gateway, with connections for the time of an `async with` block.

    It is built on aiohttp, because httpx takes more CPU for each token than the servers that
    `corral bench` measures.
    """

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        *,
        connect_seconds: float = 10,
        silence_seconds: float | None = None,
        use_proxy: bool = False,
        verify_tls: bool = True,
        keep_alive: bool = True,
    ) -> None:
        self.url = url
        self.silence_seconds = silence_seconds
        self._api_key = api_key
        self._url_has_login = "@" in urlsplit(url).netloc
        self._timeout = aiohttp.ClientTimeout(connect=connect_seconds, sock_read=silence_seconds)
        self._proxy = proxy_for(url) if use_proxy else None
        self._verify_tls = verify_tls
        self._keep_alive = keep_alive
        self._responses = weakref.WeakSet[aiohttp.ClientResponse]()

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, ssl=self._verify_tls, force_close=not self._keep_alive
            ),
            cookie_jar=aiohttp.DummyCookieJar(),  # One client may call for many people.
            max_field_size=100 * 1024,  # A proxy's cookies and policies can pass aiohttp's 8 KiB.
            proxy=self._proxy,
            timeout=self._timeout,
        )
        return self

    async def __aexit__(self, *error: object) -> None:
        # Closing the session alone would leave whoever reads a reply waiting.
        for response in list(self._responses):
            response.close()
        await self._session.close()

    async def call(
        self,
        path: str,
        body: Body | None = None,
        *,
        headers: HeaderList = (),
        method: str | None = None,
    ) -> Any:
        """Return a route's JSON reply. The method is POST with a body, and GET without one."""
        method = method or ("GET" if body is None else "POST")
        async with self._request(method, path, body, headers) as response:
            return json.loads(await response.read())

    async def relay(self, method: str, path: str, headers: HeaderList) -> RawReply:
        """Pass on a browser's request that has no body, and return the reply whatever it is."""
        async with self._exchange(method, path, None, headers) as response:
            return RawReply(response.status, response.raw_headers, await response.read())

    async def upload(self, name: str, content: bytes, purpose: str) -> str:
        """Store a file at the gateway, and return its id."""
        form = aiohttp.FormData({"purpose": purpose})
        form.add_field("file", io.BytesIO(content), filename=name)
        async with self._request("POST", "/v1/files", form) as response:
            return str(json.loads(await response.read())["id"])

    async def download(self, file_id: str) -> bytes:
        """Return the content of a file that the gateway stores."""
        async with self._request("GET", f"/v1/files/{file_id}/content", None) as response:
            return await response.read()

    async def stream(
        self, path: str, body: Body | aiohttp.FormData, *, headers: HeaderList = ()
    ) -> AsyncGenerator[Any]:
        """Yield the events of a reply to a body that asks for a stream. Closing this cancels it."""
        reader = EventReader()
        async with self._request("POST", path, body, headers) as response:
            async for received in response.content.iter_any():
                for event in reader.feed(received):
                    if event.get("error"):
                        raise _refusal(event, None)
                    yield event
        if not reader.done:
            raise StreamCut("The gateway ended the stream before the answer was complete.")

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Body | aiohttp.FormData | None, headers: HeaderList = ()
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Like `_exchange`, but a reply that is no success is an error too."""
        async with self._exchange(method, path, body, headers) as response:
            if response.status >= HTTPStatus.MULTIPLE_CHOICES:
                raise await self._failure(response)
            yield response

    @contextlib.asynccontextmanager
    async def _exchange(
        self, method: str, path: str, body: Body | aiohttp.FormData | None, headers: HeaderList
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request, and turn whatever fails, in the block too, into a `CorralError`."""
        if self._session.closed:
            raise ConnectionBroken(f"The client of {self.url} is closed.")
        headers = headers or bearer(self._api_key)
        if self._url_has_login:  # A user and password take the header that a key would go in.
            headers = [(name, value) for name, value in headers if name != "authorization"]
        try:
            async with self._session.request(
                method,
                self.url + path,
                data=_as_json(body) if isinstance(body, dict) else body,
                headers=headers,
                allow_redirects=False,
            ) as response:
                self._responses.add(response)
                yield response
        except aiohttp.ClientSSLError as error:
            raise Unreachable(
                f"TLS to {self.url} failed: {first_line(error.__cause__ or error)}. "
                "See SSL_CERT_FILE."
            ) from error
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(
                f"No gateway answers at {self.url}. Start one with `corral serve`, or pass --url."
            ) from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ConnectionBroken(
                f"The connection to {self.url} broke: {_why_broken(error)}"
            ) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UnexpectedReply(self.url) from error

    async def _failure(self, response: aiohttp.ClientResponse) -> CorralError:
        try:
            reply = json.loads(await response.read())
            if isinstance(reply["error"], dict):
                return _refusal(reply, response.status)
            reason = reply["error"]  # Another kind of server: a gateway's error is an object.
        except (ValueError, LookupError, TypeError):
            reason = None
        return UnexpectedReply(
            self.url, f"HTTP {response.status}: {reason or response.reason or ''}"
        )


def bearer(key: str | None) -> HeaderList:
    """Return the header that carries a key, if there is one."""
    key = (key or "").strip()
    return [("authorization", f"Bearer {key}")] if key else []


def _as_json(body: Body) -> aiohttp.BytesIOPayload:
    try:
        encoded = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        raise CorralError(
            "The text holds half a character, or bytes that are not UTF-8."
        ) from error
    return aiohttp.BytesIOPayload(io.BytesIO(encoded), content_type="application/json")


def _refusal(reply: Any, http_status: int | None) -> Refused:
    error = reply["error"]
    if not isinstance(error, dict):  # Some of the servers that `corral bench` measures.
        error = {"message": error}
    return Refused(str(error["message"]), str(error.get("code")), http_status, error.get("param"))


def _why_broken(error: Exception) -> str:
    """Return why a connection broke."""
    # For these two, aiohttp's own words cite a status 400 that nobody sent.
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the reply stopped before it was complete."
    if type(error) is aiohttp.ClientResponseError:  # Its subclasses carry a proxy's real status.
        return "the reply is not valid HTTP. Check --url."
    return first_line(error)


def proxy_for(url: str) -> str | None:
    """Return the environment's proxy for a URL. aiohttp's own lookup would also send ~/.netrc."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    is_local = parts.hostname in ("127.0.0.1", "localhost", "::1")
    if is_local or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


def takes_requests(model: dict[str, Any]) -> bool:
    """Return whether a model in `/status` is ready, or gets a worker when a request comes."""
    return bool(model["state"] == "ready" or model["on_demand"])


def describe_workers(model: dict[str, Any]) -> str:
    """Return what answers for a model in `/status`, such as `2`, `on demand` or `external`."""
    if route := model["route"]:
        total = sum(route["to"].values())
        shares = [f"{name} {weight / total:.0%}" for name, weight in route["to"].items()]
        text = "to " + ", ".join(shares if len(shares) > 1 else route["to"])
        return "; then ".join([text, *route["fallback"]])
    if model["external"]:
        return "external"
    return "on demand" if model["on_demand"] and not model["workers"] else str(model["workers"])


def with_spaces(prompt: str, options: list[str]) -> list[str]:
    """Put a space before each option, unless it or the prompt's end has one."""
    return [
        option if prompt[-1:].isspace() or option[:1].isspace() else f" {option}"
        for option in options
    ]
