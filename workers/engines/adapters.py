"""Loads LoRA adapters on first use, and keeps them within a bound on memory, on any engine."""

import asyncio
import contextlib
import logging
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from corral.model.adapters import locate_adapter, read_adapter, refusal
from corral.model.checkpoint import Checkpoint
from corral.model.lora import AdapterError, Lora
from corral.model.lora_fit import check_fit
from corral.protocol.wire import Adapter, Output, Submit

log = logging.getLogger(__name__)

Ticket = asyncio.Future[None]


class AdapterLimits(NamedTuple):
    """The most that an engine takes of adapters."""

    bytes: int
    loaded: float = math.inf
    held: float = math.inf
    """How many different ones its sequences may use at once."""


class AdapterStore(Protocol):
    """Where an engine holds its adapters' weights. Its methods are called one at a time."""

    async def measure(self, lora: Lora) -> int:
        """Return the bytes that an adapter would take. Refuse one that cannot be applied."""

    async def add(self, lora: Lora) -> None: ...

    async def remove(self, digest: str) -> None: ...


class AdapterCache:
    """Decides which adapters are in an engine's store.

    The longest unused one makes room first, and one that a sequence holds never does. Adapters get
    room in the order in which they were asked for. While one waits, those that must go for it take
    no new sequences, so its wait ends with theirs.
    """

    def __init__(self, store: AdapterStore, base: Checkpoint, limits: AdapterLimits) -> None:
        self._store = store
        self._base = base
        self._limits = limits
        self.sizes: dict[str, int] = {}
        """The bytes of each loaded adapter by its digest, the least recently used first."""
        self.downloads = 0
        """How many are under way. Their sequences wait and use no CPU, but the engine is well."""
        self._holders = Counter[str]()
        self._leaving: list[str] = []
        self._tickets: dict[Adapter, list[Ticket]] = {}
        """One for each sequence that waits for an adapter."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()

    async def acquire(self, adapter: Adapter) -> None:
        """Hold an adapter until `release`, loading it first if need be. May raise AdapterError."""
        digest = adapter.digest
        if digest in self.sizes and digest not in self._leaving and self._can_hold(digest):
            self._hold(digest)
            return
        if adapter not in self._tickets:
            self._tickets[adapter] = []
            task = asyncio.create_task(self._serve_tickets(adapter))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        ticket = Ticket()
        self._tickets[adapter].append(ticket)
        try:
            await ticket
        except asyncio.CancelledError:
            if not (ticket.cancelled() or ticket.exception()):
                self.release(adapter)
            self._changed.set()
            raise

    def release(self, adapter: Adapter) -> None:
        self._holders -= Counter([adapter.digest])
        if adapter.digest not in self._holders:
            self._mark_used(adapter.digest)
            self._changed.set()

    async def try_out(self, adapter: Adapter) -> None:
        """Load and unload an adapter, so that a worker refuses at start one that it cannot load."""
        try:
            await self.acquire(adapter)
        except AdapterError as error:
            raise refusal(adapter.name, adapter.source, error) from error
        self.release(adapter)
        await self._evict(adapter.digest)

    def _can_hold(self, digest: str) -> bool:
        return digest in self._holders or len(self._holders) < self._limits.held

    def _hold(self, digest: str) -> None:
        self._holders[digest] += 1
        self._mark_used(digest)

    def _mark_used(self, digest: str) -> None:
        self.sizes[digest] = self.sizes.pop(digest)

    async def _serve_tickets(self, adapter: Adapter) -> None:
        """Load an adapter, and then let all sequences that wait for it hold it, or fail them."""
        problem = None
        try:
            await self._load(adapter)
        except AdapterError as error:
            problem = str(error)
            log.warning("Cannot load the adapter %s (%s): %s", adapter.name, adapter.source, error)
        except Exception:  # Whatever one adapter does, the others and the base must go on.
            problem = "the engine failed on it. The worker's log has the cause."
            log.exception("Cannot load the adapter %s (%s)", adapter.name, adapter.source)
        for ticket in self._tickets.pop(adapter):
            if ticket.cancelled():
                continue
            if problem:
                ticket.set_exception(AdapterError(problem))
            else:
                self._hold(adapter.digest)
                ticket.set_result(None)

    async def _load(self, adapter: Adapter) -> None:
        if adapter.digest not in self.sizes:
            # Before its turn, so that a slow download keeps no other adapter waiting.
            with self._downloading():
                await asyncio.to_thread(locate_adapter, adapter)
        async with self._turn:
            if adapter.digest in self.sizes:
                await self._make_room(adapter, 0)
                return
            with self._downloading():  # A folder may be on a slow network drive.
                lora = await asyncio.to_thread(read_adapter, adapter)
                await asyncio.to_thread(check_fit, lora, self._base)
            if (size := await self._store.measure(lora)) > self._limits.bytes:
                raise AdapterError(
                    f"it needs {size:,} bytes, and the worker has {self._limits.bytes:,} for "
                    "adapters. Raise --max-lora-bytes, within what the KV cache leaves free."
                )
            if await self._make_room(adapter, size):
                await self._store.add(lora)
                self.sizes[adapter.digest] = size

    @contextlib.contextmanager
    def _downloading(self) -> Iterator[None]:
        self.downloads += 1
        try:
            yield
        finally:
            self.downloads -= 1

    async def _make_room(self, adapter: Adapter, size: int) -> bool:
        """Wait for room, and evict to make it. Return False if no sequence waits any more."""
        try:
            while not all(ticket.cancelled() for ticket in self._tickets[adapter]):
                self._leaving = self._in_the_way(adapter.digest, size)
                if not self._leaving:
                    return True
                if self._holders.keys().isdisjoint(self._leaving):
                    await self._evict(self._leaving[0])
                else:
                    self._changed.clear()
                    await self._changed.wait()
            return False
        finally:
            self._leaving = []

    def _in_the_way(self, digest: str, size: int) -> list[str]:
        """Return the adapters that must go, or come to rest, before this one can be held."""
        excess = sum(self.sizes.values()) + size - self._limits.bytes
        count = len(self.sizes.keys() | {digest})
        found = list[str]()
        for other in sorted(self.sizes, key=self._holders.__contains__):  # Idle ones first.
            if excess > 0 or count - len(found) > self._limits.loaded:
                found.append(other)
                excess -= self.sizes[other]
        if not self._can_hold(digest):
            found.append(next(other for other in self.sizes if other in self._holders))
        return found

    async def _evict(self, digest: str) -> None:
        del self.sizes[digest]
        await self._store.remove(digest)


def unable_output(submit: Submit, error: AdapterError) -> Output:
    """Return the output that ends a submit whose adapter this worker cannot load."""
    name = submit.adapter and submit.adapter.name
    return Output(submit.id, finish="unable", error=f"Cannot load the adapter {name}: {error}")
