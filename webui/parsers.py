"""Has helper processes parse what visitors send. Keys take turns, and each job has a bound."""

import asyncio
import base64
import json
import logging
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from corral.errors import BodyTooLarge, CorralError, InvalidRequest
from corral.runtime.fair_semaphore import FairSemaphore
from corral.runtime.helpers import Crashed, Helpers, TooCostly
from corral.webui.markdown import as_plain_text
from corral.webui.parser_process import MAX_MEMORY

log = logging.getLogger(__name__)

_RENDER_SECONDS = 3
_READ_SECONDS = 60
# Only a helper that gets no CPU at all takes this much longer than its limit.
_PATIENCE_SECONDS = 120


class Rendered(NamedTuple):
    blocks: list[str]
    cpu_seconds: float


class RecordToCount(NamedTuple):
    line: int
    opening: str
    uncounted: list[str]
    input: Any


class _Pool:
    """Two helpers, of which a key uses one at a time."""

    def __init__(self, cpu_seconds: float) -> None:
        self._slots = FairSemaphore(2, per_tenant=1)
        self.helpers = Helpers(
            "corral.webui.parser_process",
            str(cpu_seconds),
            patience=_PATIENCE_SECONDS + cpu_seconds,
        )

    async def ask(self, tenant: str, *question: Any) -> Any:
        try:
            async with self._slots.turn(tenant), self.helpers.borrow() as helper:
                answer = await helper.ask(json.dumps(question).encode(), json.loads)
        except (Crashed, OSError) as crash:
            log.error("The UI's parser crashed: %s", crash)
            raise InvalidRequest(
                "That could not be read. The server's log has the cause."
            ) from None
        if "error" in answer:
            raise InvalidRequest(answer["error"])
        return answer["result"]


class Parsers:
    """The UI's helper processes. A long file is read by others than those that render answers."""

    def __init__(self) -> None:
        self._renderers = _Pool(_RENDER_SECONDS)
        self._readers = _Pool(_READ_SECONDS)

    async def render(self, tenant: str, text: str) -> Rendered:
        """Return the HTML of each block. A text that is too costly is shown as it is."""
        # Shielded, because each answer that is stopped would otherwise end a helper.
        return await asyncio.shield(self._render(tenant, text))

    async def text(self, tenant: str, name: str, content: bytes) -> str:
        """Return the text of a file."""
        return str(await self._read(tenant, "text", name, base64.b64encode(content).decode()))

    async def records(
        self, tenant: str, kind: Literal["table", "file"], given: str, *, plain: bool
    ) -> tuple[int, Iterator[list[RecordToCount]]]:
        """Return the number of records in a component's value, and their batches."""
        count, batches = await self._read(tenant, kind, given, plain)
        return count, ([RecordToCount(*row) for row in json.loads(batch)] for batch in batches)

    async def aclose(self) -> None:
        await self._renderers.helpers.aclose()
        await self._readers.helpers.aclose()

    async def _render(self, tenant: str, text: str) -> Rendered:
        try:
            return Rendered(*await self._renderers.ask(tenant, "render", text))
        except (TooCostly, CorralError):
            return Rendered([as_plain_text(text)], _RENDER_SECONDS)

    async def _read(self, tenant: str, *question: Any) -> Any:
        try:
            return await self._readers.ask(tenant, *question)
        except TooCostly:
            raise BodyTooLarge(
                f"That takes more than {MAX_MEMORY // 2**30} GiB or {_READ_SECONDS} seconds to "
                "read here. Split it, or count it with the command corral count."
            ) from None
