"""Replies with a generation, streamed or whole."""

from typing import Any, Protocol

from starlette.responses import Response

from corral.gateway.generation.run import Generation
from corral.gateway.http.replies import sized_reply
from corral.gateway.http.sse import EventStream, EventWriter


class Writer(EventWriter, Protocol):
    """Writes a generation in one dialect, as events or as one body."""

    async def whole(self) -> dict[str, Any]: ...


async def generation_reply(generation: Generation, writer: Writer, *, stream: bool) -> Response:
    """Return a stream of events, or else wait for the end and return one body."""
    if stream:
        return EventStream(generation, writer)
    return sized_reply(await writer.whole(), generation.threads())
