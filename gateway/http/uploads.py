"""Receives request bodies, within limits on their size, their pace and their memory together."""

import asyncio
from collections import Counter

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from corral.errors import BodyTimedOut, BodyTooLarge, Overloaded
from corral.gateway.generation.context import RequestContext
from corral.settings import GatewaySettings

# A body's first bytes are not counted, so big bodies never keep an ordinary request out.
_FREE_BYTES = 2**16
_MIN_BYTES_PER_SECOND = 2**14


class Uploads:
    """A gateway's request bodies. Each counts from its arrival until it is released."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._timeout = settings.body_timeout
        self._max_body = settings.limits.max_body_bytes
        self._max_total = max(settings.max_buffered_bytes, self._max_body)
        self._max_for_key = max(settings.max_buffered_bytes // 2, self._max_body)
        self._by_request: dict[RequestContext, int] = {}
        self._by_tenant = Counter[str]()

    async def receive(self, context: RequestContext, headers: Headers, receive: Receive) -> bytes:
        """Return a request's whole body."""
        declared, size, parts = int(headers.get("content-length", 0)), 0, list[bytes]()
        clock = asyncio.get_running_loop().time
        began = clock()
        while max(declared, size) <= self._max_body:
            due = min(clock(), began + size / _MIN_BYTES_PER_SECOND) + self._timeout
            try:
                async with asyncio.timeout_at(due):
                    message = await receive()
            except TimeoutError:
                raise BodyTimedOut(
                    f"The request body stalled after {size} bytes; the limit is "
                    f"{self._timeout:g} seconds (--body-timeout)."
                ) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            parts.append(message.get("body", b""))
            size += len(parts[-1])
            if _FREE_BYTES < size <= self._max_body:
                self._hold(context, size)
            if size <= self._max_body and not message.get("more_body"):
                return b"".join(parts)
        raise BodyTooLarge(
            f"The request body has {declared or f'at least {size}'} bytes; "
            f"the limit is {self._max_body} (--max-body-bytes)."
        )

    def release(self, context: RequestContext) -> None:
        if size := self._by_request.pop(context, 0):
            self._by_tenant[context.tenant] -= size

    def _hold(self, context: RequestContext, size: int) -> None:
        self.release(context)
        if self._by_tenant.total() + size > self._max_total:
            whose, limit = "The", self._max_total
        elif context.key and self._by_tenant[context.tenant] + size > self._max_for_key:
            whose, limit = "This key's", self._max_for_key
        else:
            self._by_request[context] = size
            self._by_tenant[context.tenant] += size
            return
        raise Overloaded(
            f"{whose} request bodies in flight have reached the limit of {limit} bytes "
            "(--max-buffered-bytes). Send this one again soon."
        )
