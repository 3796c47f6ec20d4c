"""The remote engine for a GGUF file, which starts its own `llama-server` and keeps it running."""

import asyncio
import contextlib
import logging

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.gguf.metadata import served_context
from corral.protocol.profile import Profile
from corral.runtime.files import Stamp, stamp_of
from corral.settings import WorkerSettings
from corral.workers.engines.remote.client import ServerError
from corral.workers.engines.remote.engine import RemoteEngine
from corral.workers.engines.remote.gguf_options import read_gguf_options
from corral.workers.engines.remote.llama_process import LlamaProcess, find_program

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class GgufEngine(RemoteEngine):
    """A remote engine that owns its server."""

    def __init__(self, checkpoint: Checkpoint, profile: Profile, settings: WorkerSettings) -> None:
        assert checkpoint.gguf
        arguments, flags = read_gguf_options(settings)
        super().__init__(checkpoint, profile, settings, options=("", "", arguments))
        self._files = checkpoint.gguf
        context = served_context(self._files, settings.engine.max_context)
        if context < self.context_length:
            log.warning(
                "The context is %d of the model's %d tokens, to save memory. To choose another, "
                "pass --max-context.",
                context,
                self.context_length,
            )
        self.context_length = self._max_context = context
        path = self._files.paths[0].absolute()
        self._flags = ["--model", str(path), "--ctx-size", str(context), *flags]
        self._stamps = self._current_stamps()
        self._process: LlamaProcess | None = None

    def check(self) -> None:
        find_program()
        header = self._files.header
        if not (header.tensor_count or header.get("split.tensors.count", int)):
            raise SetupError(f"{header.file} holds a vocabulary and no weights.")

    async def start(self) -> None:
        self.check()
        await asyncio.to_thread(self._files.fetch)
        await self._start_server()

    async def rejoin(self) -> None:
        """Replace the server, which has died or hangs. Raise if the new one cannot load."""
        log.warning("Starting llama-server again")
        await asyncio.to_thread(self.close)
        await self._start_server()

    def close(self) -> None:
        if self._process:
            self._process.close()

    async def _start_server(self) -> None:
        name = self._files.header.file
        if self._current_stamps() != self._stamps:  # It would answer under the old revision.
            raise SetupError(f"{name} has changed since it was read. Start the worker again.")
        process = self._process = LlamaProcess(self._flags)
        ending = asyncio.create_task(process.wait())
        joining = asyncio.create_task(self._join_when_loaded(process))
        try:
            await asyncio.wait([ending, joining], return_when=asyncio.FIRST_COMPLETED)
            if not joining.done():
                raise SetupError(f"While loading {name}, llama-server {ending.result()}")
            joining.result()
        finally:
            ending.cancel()
            joining.cancel()

    async def _join_when_loaded(self, process: LlamaProcess) -> None:
        self._client.url, self._client.key = await process.url(), process.key
        while True:
            with contextlib.suppress(ServerError):  # It answers 503 while it loads.
                await self._client.get_text("/health")
                break
            await asyncio.sleep(_POLL_SECONDS)
        await super().start()

    def _current_stamps(self) -> list[Stamp]:
        if self._files.repository:  # A commit's files never change.
            return []
        return list(map(stamp_of, self._files.paths))
