"""How terminal commands call a gateway."""

import contextlib
import json
import ssl
from collections.abc import Iterator
from typing import Any

import httpx

from corral.cli.flags import check_key, parse_url
from corral.client.sse import EventReader
from corral.errors import CorralError, SetupError, first_line


class GatewayClient:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = parse_url(url, "--url").removesuffix("/v1")
        api_key = check_key(api_key)
        local = httpx.URL(self.url).host in ("127.0.0.1", "localhost", "::1")
        self._http = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(None, connect=10),
            trust_env=not local,
            verify=ssl.create_default_context() if self.url.startswith("https") else True,
        )

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with self._request(path, body) as response:
            return json.loads(response.read())

    def events(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        with self._request(path, {**body, "stream": True}) as response:
            reader = EventReader()
            for event in (
                event for received in response.iter_bytes() for event in reader.feed(received)
            ):
                if "error" in event:
                    raise CorralError(event["error"]["message"])
                yield event
        if not reader.done:
            raise CorralError("The gateway ended the stream before the answer was complete.")

    def default_model(self) -> str:
        """The model to use when the user names none."""
        models = [
            m for m in self.call("/status")["models"] if m["workers"] and m["kind"] == "generation"
        ]
        if not models:
            raise SetupError(f"{self.url} has no ready model. `corral status` shows its workers.")
        return str(models[0]["id"])

    @contextlib.contextmanager
    def _request(self, path: str, body: dict[str, Any] | None) -> Iterator[httpx.Response]:
        try:
            with self._http.stream("GET" if body is None else "POST", path, json=body) as response:
                if not response.is_success:
                    raise CorralError(json.loads(response.read())["error"]["message"])
                yield response
        except httpx.ConnectError as error:
            if "SSL" in str(error):
                raise SetupError(
                    f"TLS to {self.url} failed: {first_line(error)}. See SSL_CERT_FILE."
                ) from error
            raise SetupError(
                f"No gateway answers at {self.url}. Start one with `corral serve`, or pass --url."
            ) from error
        except httpx.HTTPError as error:
            raise CorralError(f"The connection to {self.url} broke: {first_line(error)}") from error
        except UnicodeEncodeError as error:
            raise CorralError(
                "The text holds half a character, or bytes that are not UTF-8."
            ) from error
        except (ValueError, KeyError, TypeError) as error:
            raise SetupError(
                f"{self.url} does not answer as a Corral gateway. Check --url."
            ) from error
