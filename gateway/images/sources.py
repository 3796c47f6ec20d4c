"""Gets an image's file from its URL: a data URL, or one on a host that the operator lists."""

import asyncio
import base64
import binascii
import io
from urllib.parse import unquote

import httpx
from PIL import Image

from corral import __version__
from corral.errors import InvalidRequest, SetupError, first_line, quote
from corral.settings import ImageSettings

_MAX_REDIRECTS = 5
_DEFAULT_PORTS = {"http": 80, "https": 443}


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str) -> bytes:
    """Return the file in a data URL. Its media type is not read, as clients often get it wrong."""
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise InvalidRequest("its data URL lacks ;base64 before the comma")
    try:
        return base64.b64decode(f"{unquote(payload)}==", altchars=b"-_")
    except (binascii.Error, ValueError):
        raise InvalidRequest("its data is not base64") from None


def data_url(data: bytes, param: str) -> str:
    """Return an image's file as a data URL, with the media type that its header shows."""
    try:
        with Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP", "GIF")) as image:
            media_type = image.get_format_mimetype()
    except (OSError, ValueError, Image.DecompressionBombError):
        problem = "it is no JPEG, PNG, WebP or GIF file"
        raise InvalidRequest(f"The image {param} cannot be used: {problem}.", param=param) from None
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


class Fetcher:
    """Downloads images from the listed hosts, and sends nothing to any other."""

    def __init__(self, settings: ImageSettings) -> None:
        self._hosts = set(map(_parse_host, settings.image_host))
        self._seconds = settings.image_timeout
        self._tls = httpx.create_ssl_context() if self._hosts else None

    async def fetch(self, url: str, max_bytes: int) -> bytes:
        """Return the file, or more than `max_bytes` of it."""
        try:
            address = self._allowed(httpx.URL(url), "it is")
            host = address.netloc.decode()
            async with asyncio.timeout(self._seconds), self._client() as client:
                return await self._download(client, address, max_bytes)
        except TimeoutError:
            raise InvalidRequest(
                f"it did not arrive from {host} within {self._seconds:g} seconds (--image-timeout)"
            ) from None
        except (httpx.InvalidURL, UnicodeError):
            raise InvalidRequest(f"{quote(url)} is not a valid URL") from None
        except httpx.HTTPError as error:
            raise InvalidRequest(f"fetching it from {host} failed ({first_line(error)})") from None

    def _client(self) -> httpx.AsyncClient:
        """Return a client for one image, so that no request gets another's cookies."""
        assert self._tls
        headers = {"user-agent": f"corral/{__version__}", "accept-encoding": "identity"}
        return httpx.AsyncClient(verify=self._tls, headers=headers, timeout=None, trust_env=False)

    async def _download(self, client: httpx.AsyncClient, url: httpx.URL, max_bytes: int) -> bytes:
        for _ in range(1 + _MAX_REDIRECTS):
            async with client.stream("GET", url) as response:
                if response.next_request:
                    url = self._allowed(response.next_request.url, "it is redirected to")
                    continue
                if response.status_code != 200:
                    raise InvalidRequest(f"{url.netloc.decode()} answered {response.status_code}")
                data = bytearray()
                async for piece in response.aiter_raw():  # Raw, so that nothing is inflated.
                    data += piece
                    if len(data) > max_bytes:
                        break
                return bytes(data)
        raise InvalidRequest(f"it is redirected more than {_MAX_REDIRECTS} times")

    def _allowed(self, url: httpx.URL, lead: str) -> httpx.URL:
        if url.scheme not in _DEFAULT_PORTS:
            raise InvalidRequest(f"{lead} {quote(str(url))}, which is no data, http or https URL")
        ports = [url.port] if url.port else [None, _DEFAULT_PORTS[url.scheme]]
        if not any((url.host, port) in self._hosts for port in ports):
            raise InvalidRequest(
                f"{lead} a URL on {quote(url.netloc.decode())}, from which this gateway does not "
                "fetch (--image-host). Send it as a data URL"
            )
        return url


def _parse_host(listed: str) -> tuple[str, int | None]:
    """Return the host, and the port if it is not the scheme's usual one."""
    try:
        url = httpx.URL(f"//{listed}")
    except (httpx.InvalidURL, UnicodeError):
        url = httpx.URL()
    if not url.host or any(sign in listed for sign in "/*@?#, "):
        raise SetupError(
            f"--image-host {listed} is not a host, such as example.com or 10.0.0.5:9000. "
            "Give the flag once for each."
        )
    return url.host, url.port
