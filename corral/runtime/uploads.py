"""Receives request bodies, within limits on their size, their pace and their memory together."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from corral.errors import BodyTimedOut, BodyTooLarge, Overloaded
from corral.runtime.fair_semaphore import FairSemaphore
from corral.settings import FREE_BYTES, GatewaySettings

_MIN_BYTES_PER_SECOND = 2**14
# Bounds the room that uploads take in the folder for temporary files.
_FILES_AT_ONCE = 16
# These keep their room until they are transcribed, and must be enough to fill workers' batches.
_RECORDINGS_AT_ONCE = 64


@dataclass(frozen=True)
class BodyLimits:
    """The bounds on one request's body."""

    max_bytes: int
    flag: str = "--max-body-bytes"
    """What sets `max_bytes`."""
    max_buffered_bytes: int = GatewaySettings.max_buffered_bytes
    timeout: float = GatewaySettings.body_timeout
    is_file: bool = False
    """It is a form with a file, which its route writes to disk as it comes."""
    is_recording: bool = False
    """The file's route takes long to answer, so it takes turns apart from other uploads."""


class Uploads:
    """A server's request bodies. Each counts in `buffered` until its reply has ended."""

    def __init__(self, buffered: Counter[str]) -> None:
        self._file_slots = FairSemaphore(_FILES_AT_ONCE, per_tenant=_FILES_AT_ONCE // 2)
        self._recording_slots = FairSemaphore(
            _RECORDINGS_AT_ONCE, per_tenant=_RECORDINGS_AT_ONCE // 2
        )
        self._by_tenant = buffered

    async def receive(
        self, tenant: str, limits: BodyLimits, headers: Headers, receive: Receive
    ) -> bytes:
        """Return a request's whole body, which must be released."""
        arrival = _Arrival(headers, receive, limits)
        parts = list[bytes]()
        held = 0
        try:
            while True:
                message = await arrival.receive()
                parts.append(message.get("body", b""))
                if arrival.size > FREE_BYTES:
                    self._hold(tenant, arrival.size - held, limits)
                    held = arrival.size
                if not message.get("more_body"):
                    return b"".join(parts)
        except BaseException:
            self.release(tenant, held)
            raise

    def release(self, tenant: str, size: int) -> None:
        if size > FREE_BYTES:
            self._by_tenant -= Counter({tenant: size})

    @contextlib.asynccontextmanager
    async def file(
        self, tenant: str, limits: BodyLimits, headers: Headers, receive: Receive
    ) -> AsyncIterator[Receive]:
        """Wait for the tenant's turn, and yield a `receive` for a form with a file."""
        arrival = _Arrival(headers, receive, limits)
        arrival.check_size()
        slots = self._recording_slots if limits.is_recording else self._file_slots
        async with slots.turn(tenant):
            arrival.restart_clock()
            yield arrival.receive

    def _hold(self, tenant: str, more: int, limits: BodyLimits) -> None:
        for_all = max(limits.max_buffered_bytes, limits.max_bytes)
        for_key = max(limits.max_buffered_bytes // 2, limits.max_bytes)
        if self._by_tenant.total() + more > for_all:
            whose, limit = "The", for_all
        elif tenant and self._by_tenant[tenant] + more > for_key:
            whose, limit = "This key's", for_key
        else:
            self._by_tenant[tenant] += more
            return
        raise Overloaded(
            f"{whose} request bodies in flight have reached the limit of {limit} bytes "
            "(--max-buffered-bytes). Send this one again soon."
        )


class _Arrival:
    """One body as it arrives."""

    def __init__(self, headers: Headers, receive: Receive, limits: BodyLimits) -> None:
        self._receive = receive
        self._limits = limits
        self._declared = int(headers.get("content-length", 0))
        self._clock = asyncio.get_running_loop().time
        self.restart_clock()
        self.size = 0
        self._is_whole = False

    def restart_clock(self) -> None:
        self._began = self._clock()

    async def receive(self) -> Message:
        if self._is_whole:
            return await self._receive()  # Only a disconnect can come, at any time.
        self.check_size()
        timeout = self._limits.timeout
        due = min(self._clock(), self._began + self.size / _MIN_BYTES_PER_SECOND) + timeout
        try:
            async with asyncio.timeout_at(due):
                message = await self._receive()
        except TimeoutError:
            raise BodyTimedOut(
                f"The request body stalled after {self.size} bytes; the limit is "
                f"{timeout:g} seconds (--body-timeout)."
            ) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self.size += len(message.get("body", b""))
        self.check_size()
        self._is_whole = not message.get("more_body")
        return message

    def check_size(self) -> None:
        limits = self._limits
        margin = FREE_BYTES if limits.is_file else 0  # For the rest of the form.
        if max(self._declared, self.size) > limits.max_bytes + margin:
            raise BodyTooLarge(
                f"The request body has {self._declared or f'at least {self.size}'} bytes; "
                f"the limit is {limits.max_bytes} ({limits.flag})."
            )
