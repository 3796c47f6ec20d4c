"""The routes that a page's scripts call: the limits on their JSON, and replies in frames."""

import json
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.responses import StreamingResponse

from corral.errors import CorralError
from corral.runtime.json_limits import check_values
from corral.runtime.threads import Threads
from corral.webui import markup
from corral.webui.visitor import Visitor, visitor_of


def new_router() -> APIRouter:
    return APIRouter(route_class=_Route)


class _Route(APIRoute):
    """Refuses a body with too many values before FastAPI parses it."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def check_and_handle(request: Request) -> Response:
            visitor, body = await visitor_of(request), await request.body()
            threads = Threads(request.app.state.threads, visitor.tenant, len(body))
            await threads.run_unless_small(partial(check_values, body, "That", visitor.limits))
            return await handle(request)

        return check_and_handle if self.body_field else handle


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
