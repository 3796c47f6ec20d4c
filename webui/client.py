"""The gateway, called with each visitor's own key. The UI has none."""

import contextlib
import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import httpx

from corral.client.sse import EventReader


class Trouble(Exception):
    """Something to tell the visitor in plain words."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


NO_MODEL = "No model is ready yet. Models appear here by themselves once a worker is up."
_PLAIN_WORDS = {
    "invalid_api_key": "This gateway needs a valid API key. Enter yours at the top of the page.",
    "context_length_exceeded": (
        "The context is full. Start a new chat, or shorten the text. {message}"
    ),
}


class Gateway:
    def __init__(self, url: str, *, verify: bool = True) -> None:
        self._http = httpx.AsyncClient(
            base_url=url,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
            verify=verify and url.startswith("https") and ssl.create_default_context(),
        )

    async def call(self, path: str, key: str, body: dict[str, Any] | None = None) -> Any:
        async with self._request(path, key, body) as response:
            return json.loads(await response.aread())

    async def chat(self, key: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
        """Closing it stops the generation."""
        body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        reader = EventReader()
        async with self._request("/v1/chat/completions", key, body) as response:
            async for received in response.aiter_bytes():
                for event in reader.feed(received):
                    if "error" in event:
                        raise _trouble(event["error"])
                    yield event
        if not reader.done:
            raise Trouble("The gateway went away in the middle of the answer.")

    async def aclose(self) -> None:
        await self._http.aclose()

    @contextlib.asynccontextmanager
    async def _request(
        self, path: str, key: str, body: dict[str, Any] | None
    ) -> AsyncIterator[httpx.Response]:
        headers = (
            {b"authorization": f"Bearer {key.strip()}".encode()} if key and key.strip() else {}
        )
        try:
            async with self._http.stream(
                "POST" if body else "GET",
                path,
                json=body,
                headers=headers,
                timeout=httpx.Timeout(None if body else 10, connect=5),
            ) as response:
                if not response.is_success:
                    raise _trouble(json.loads(await response.aread())["error"])
                yield response
        except (httpx.HTTPError, ValueError, KeyError) as error:
            raise Trouble("The gateway does not answer. This page will keep trying.") from error


def chosen(model: str | None) -> str:
    if not model:
        raise Trouble(NO_MODEL)
    return model


def _trouble(error: dict[str, Any]) -> Trouble:
    return Trouble(
        _PLAIN_WORDS.get(error["code"], "{message}").format(message=error["message"]), error["code"]
    )
