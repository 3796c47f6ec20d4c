"""Receives an answer from the gateway, and passes it on to a page in frames."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator
from typing import Any

from corral.client.gateway import Body
from corral.errors import CorralError
from corral.webui.errors import is_lost_connection
from corral.webui.visitor import Visitor

_FRAME_SECONDS = 0.05
_KEEP_ALIVE_SECONDS = 5
# Each frame renders the whole answer, so a long one gets fewer frames.
_PAUSE_PER_RENDER = 10


class Answer:
    """One streamed chat completion."""

    def __init__(self, visitor: Visitor, path: str, request: Body) -> None:
        self._visitor, self._path, self._request = visitor, path, request
        self._texts = {"content": "", "reasoning_content": ""}
        self._sent = dict.fromkeys(self._texts, 0)
        self._sent_blocks: list[str] = []
        self._render_seconds = 0.0
        self._is_data = "structured_outputs" in request

    async def frames(self) -> AsyncIterator[dict[str, Any]]:
        """Yield what is new, until a last frame that has `end`. Closing this stops the answer.

        A frame has the text to append, and the HTML blocks that follow the first `keep` ones.
        """
        receiving = asyncio.create_task(self._receive())
        pause, last_sent = _FRAME_SECONDS, time.monotonic()
        try:
            while not (await asyncio.wait([receiving], timeout=pause))[0]:
                if self._has_news() or time.monotonic() > last_sent + _KEEP_ALIVE_SECONDS:
                    frame = await self._frame()
                    last_sent = time.monotonic()
                    pause = max(_FRAME_SECONDS, self._render_seconds * _PAUSE_PER_RENDER)
                    yield frame
            yield await self._frame() | {"end": receiving.result()}
        finally:
            receiving.cancel()

    def _has_news(self) -> bool:
        return any(len(text) > self._sent[name] for name, text in self._texts.items())

    async def _frame(self) -> dict[str, Any]:
        texts = self._texts.copy()
        frame: dict[str, Any] = {name: text[self._sent[name] :] for name, text in texts.items()}
        self._sent = {name: len(text) for name, text in texts.items()}
        if self._is_data:
            return frame
        visitor = self._visitor
        blocks, self._render_seconds = await visitor.parsers.render(
            visitor.tenant, texts["content"]
        )
        unchanged = (new == old for new, old in zip(blocks, self._sent_blocks, strict=False))
        keep = sum(itertools.takewhile(bool, unchanged))
        self._sent_blocks = blocks
        return frame | {"keep": keep, "blocks": blocks[keep:]}

    async def _receive(self) -> dict[str, str]:
        """Read the stream to its end, and return the answer's `figures` and any `error`."""
        start, first = time.perf_counter(), 0.0
        figures: list[str] = []
        ending: list[str] = []
        stream = self._visitor.stream(self._path, self._request)
        try:
            async with contextlib.aclosing(stream) as events:
                async for event in events:
                    first = first or time.perf_counter()
                    for choice in event["choices"]:
                        if choice["finish_reason"] == "length":
                            ending.append("cut at the token limit")
                        for name in self._texts:
                            self._texts[name] += choice["delta"].get(name) or ""
                    if usage := event.get("usage"):
                        tokens = usage["completion_tokens"]
                        speed = tokens / (time.perf_counter() - start)
                        figures = [
                            f"{tokens} tokens",
                            f"{speed:.1f} tokens/s",
                            f"first token in {first - start:.2f} s",
                        ]
                        if event["model"] != self._request.get("model"):  # A route has chosen it.
                            figures.insert(0, f"by {event['model']}")
        except CorralError as error:
            is_cut = first and is_lost_connection(error)
            cause = "The gateway went away in the middle of the answer." if is_cut else None
            return {"figures": "failed", "error": cause or self._visitor.explain(error)}
        return {"figures": " · ".join(figures + ending)}
