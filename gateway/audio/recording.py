"""Has an uploaded file decoded, and keeps its samples on disk while they are needed."""

import asyncio
import importlib.util
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

import msgspec

from corral.errors import HelperFailed, InvalidRequest, SetupError, StoreUnavailable
from corral.gateway.audio.messages import Decoded, DecodeRequest, Refusal, Window
from corral.protocol.wire import SAMPLE_RATE, WINDOW_SECONDS
from corral.runtime.fair_semaphore import FairSemaphore
from corral.runtime.helpers import Crashed, Helpers, TooCostly
from corral.settings import Limits

log = logging.getLogger(__name__)

_HELPERS, _HELPERS_PER_TENANT = 4, 2
# Every usual codec is decoded several times as fast as this.
_CPU_SECONDS_PER_SECOND = 1 / 50
_decode_answer: Callable[[bytes], Decoded | Refusal] = msgspec.json.Decoder(
    Decoded | Refusal
).decode


@dataclass(frozen=True)
class Recording:
    """A recording's samples, in a file that has no name. It must be closed."""

    file: IO[bytes]
    samples: int
    windows: list[Window]

    @property
    def seconds(self) -> float:
        return self.samples / SAMPLE_RATE

    @property
    def is_clip(self) -> bool:
        """Whether a model hears all of it at once."""
        return self.seconds <= WINDOW_SECONDS

    async def read(self, window: Window) -> bytes:
        size = 2 * (window.end - window.start)
        return await asyncio.to_thread(os.pread, self.file.fileno(), size, 2 * window.start)

    def close(self) -> None:
        self.file.close()


def check_decoder() -> None:
    """Raise if PyAV is not installed."""
    if not importlib.util.find_spec("av"):
        raise SetupError.missing_extra("A gateway that takes recordings", "audio")


class RecordingLoader:
    """Decodes recordings in helper processes, at which tenants take turns."""

    def __init__(self, limits: Limits) -> None:
        self._max_seconds = limits.max_audio_seconds
        cpu_seconds = 10 + self._max_seconds * _CPU_SECONDS_PER_SECOND
        self._slots = FairSemaphore(_HELPERS, per_tenant=_HELPERS_PER_TENANT)
        self._helpers = Helpers(
            "corral.gateway.audio.reader", str(cpu_seconds), patience=10 * cpu_seconds
        )

    async def load(self, upload: IO[bytes], tenant: str) -> Recording:
        """Return a file's recording, or refuse it. All is decoded before a model hears any."""
        try:
            async with self._slots.turn(tenant):
                return await self._load(upload)
        except OSError as error:
            raise _no_room(str(error.strerror)) from None

    async def aclose(self) -> None:
        await self._helpers.aclose()

    async def _load(self, upload: IO[bytes]) -> Recording:
        # The files have names only while the helper needs them.
        with tempfile.NamedTemporaryFile() as source, tempfile.NamedTemporaryFile() as target:
            await asyncio.to_thread(shutil.copyfileobj, upload, source, 2**20)
            source.flush()
            answer = await self._ask(DecodeRequest(source.name, target.name, self._max_seconds))
            if isinstance(answer, Refusal):
                raise _unusable(answer.reason) if answer.is_files_fault else _no_room(answer.reason)
            samples = os.fdopen(os.dup(target.fileno()), "rb", buffering=0)
            return Recording(samples, answer.samples, answer.windows)

    async def _ask(self, request: DecodeRequest) -> Decoded | Refusal:
        try:
            async with self._helpers.borrow() as helper:
                return await helper.ask(msgspec.json.encode(request), _decode_answer)
        except TooCostly:
            raise _unusable("decoding it takes too much time or memory") from None
        except Crashed as crash:
            log.error("The reader of recordings crashed: %s", crash)
            raise HelperFailed(
                "The gateway's reader of recordings crashed. Its log has the cause."
            ) from None


def _unusable(reason: str) -> InvalidRequest:
    return InvalidRequest(f"file cannot be transcribed: {reason}.", param="file")


def _no_room(reason: str) -> StoreUnavailable:
    return StoreUnavailable(f"The gateway cannot hold the recording: {reason}.")
