"""Replies to a page's scripts with frames, one JSON object on each line."""

import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response, StreamingResponse

from corral.errors import CorralError
from corral.webui import markup
from corral.webui.visitor import Visitor


def frame_stream(frames: AsyncIterator[dict[str, Any]]) -> Response:
    """Send frames, of which the last has `end`. A page that leaves stops the work."""
    lines = (f"{json.dumps(frame)}\n" async for frame in frames)
    # With this type, proxies pass each line on at once.
    return StreamingResponse(lines, 200, {"x-accel-buffering": "no"}, "text/event-stream")


def result_stream(visitor: Visitor, states: AsyncIterator[str]) -> Response:
    """Send the HTML of each state of a result. An error takes the result's place."""

    async def frames() -> AsyncIterator[dict[str, Any]]:
        try:
            async for html in states:
                yield {"html": html}
        except CorralError as error:
            yield {"html": markup.notice(visitor.explain(error))}
        yield {"end": True}

    return frame_stream(frames())
