"""FastAPI's routing for the page's scripts, within the gateway's limits on a request's JSON."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from corral.runtime.json_limits import check_values
from corral.runtime.threads import Threads
from corral.webui.visitor import visitor_of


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
