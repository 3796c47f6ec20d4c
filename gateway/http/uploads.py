"""Receives request bodies, within limits on their size, their pace and their memory together."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from corral.errors import BodyTimedOut, BodyTooLarge, Overloaded
from corral.gateway.generation.context import RequestContext
from corral.runtime.turns import FairSemaphore
from corral.settings import GatewaySettings

# A body's first bytes are not counted, so big bodies never keep an ordinary request out.
_FREE_BYTES = 2**16
_MIN_BYTES_PER_SECOND = 2**14
# Bounds the room that uploads take in the folder for temporary files.
_FILES_AT_ONCE = 16


class Uploads:
    """A gateway's request bodies. Each counts from its arrival until it is released."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._timeout = settings.body_timeout
        self._max_body = settings.limits.max_body_bytes
        self._max_total = max(settings.max_buffered_bytes, self._max_body)
        self._max_for_key = max(settings.max_buffered_bytes // 2, self._max_body)
        self._max_file = settings.storage.max_file_bytes
        self._file_slots = FairSemaphore(_FILES_AT_ONCE, per_tenant=_FILES_AT_ONCE // 2)
        self._by_request: dict[RequestContext, int] = {}
        self._by_tenant = Counter[str]()

    async def receive(self, context: RequestContext, headers: Headers, receive: Receive) -> bytes:
        """Return a request's whole body."""
        body = _Arrival(headers, receive, self._timeout, self._max_body, "--max-body-bytes")
        parts = list[bytes]()
        while True:
            message = await body.receive()
            parts.append(message.get("body", b""))
            if body.size > _FREE_BYTES:
                self._hold(context, body.size)
            if not message.get("more_body"):
                return b"".join(parts)

    @contextlib.asynccontextmanager
    async def file(
        self, context: RequestContext, headers: Headers, receive: Receive
    ) -> AsyncIterator[Receive]:
        """Yield a `receive` for a form with a file, which its route writes to disk as it comes."""
        async with self._file_slots.turn(context.tenant):
            limit = self._max_file, "--max-file-bytes"
            yield _Arrival(headers, receive, self._timeout, *limit, margin=_FREE_BYTES).receive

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


class _Arrival:
    """One body as it arrives. `margin` is room for what surrounds the part that `limit` is for."""

    def __init__(
        self,
        headers: Headers,
        receive: Receive,
        timeout: float,
        limit: int,
        flag: str,
        margin: int = 0,
    ) -> None:
        self._receive, self._timeout = receive, timeout
        self._limit, self._flag, self._margin = limit, flag, margin
        self._declared = int(headers.get("content-length", 0))
        self._clock = asyncio.get_running_loop().time
        self._began = self._clock()
        self.size = 0

    async def receive(self) -> Message:
        self._check_size()
        due = min(self._clock(), self._began + self.size / _MIN_BYTES_PER_SECOND) + self._timeout
        try:
            async with asyncio.timeout_at(due):
                message = await self._receive()
        except TimeoutError:
            raise BodyTimedOut(
                f"The request body stalled after {self.size} bytes; the limit is "
                f"{self._timeout:g} seconds (--body-timeout)."
            ) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self.size += len(message.get("body", b""))
        self._check_size()
        return message

    def _check_size(self) -> None:
        if max(self._declared, self.size) > self._limit + self._margin:
            raise BodyTooLarge(
                f"The request body has {self._declared or f'at least {self.size}'} bytes; "
                f"the limit is {self._limit} ({self._flag})."
            )
