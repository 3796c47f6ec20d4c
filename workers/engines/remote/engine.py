"""Runs a worker's sequences on a remote server, and follows that server's health."""

import asyncio
import logging
import math
import time
from array import array
from collections import Counter
from collections.abc import AsyncIterator

from corral.errors import InvalidRequest, SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.config import stated_text_config
from corral.model.tokenizer import load_tokenizer
from corral.protocol.features import STANDARD_FEATURES
from corral.protocol.profile import Profile
from corral.protocol.wire import Load, Output, Submit
from corral.runtime.waiting import wait_at_most
from corral.settings import WorkerSettings
from corral.workers.engines.base import choose_context
from corral.workers.engines.remote.client import Client, ServerError
from corral.workers.engines.remote.discovery import connect
from corral.workers.engines.remote.options import RemoteArguments, read_options
from corral.workers.engines.remote.sequence import RemoteSequence
from corral.workers.engines.remote.server import RemoteServer
from corral.workers.fair_queue import FairQueue
from corral.workers.sampling.grammar import Grammars

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
# The checks include a token, for which a server that others use may have a queue.
_CONNECT_SECONDS = 120
_MISMATCH_SECONDS = 3


class RemoteEngine:
    """The engine whose model runs in a vLLM or llama.cpp server. Each sequence is a task."""

    name = "remote"

    def __init__(
        self,
        checkpoint: Checkpoint,
        profile: Profile,
        settings: WorkerSettings,
        options: tuple[str, str, RemoteArguments] | None = None,
    ) -> None:
        url, key, self._arguments = options or read_options(settings)
        self._profile = profile
        self._tokenizer = load_tokenizer(profile.tokenizer)
        self.context_length = choose_context(profile, settings.engine.max_context)
        # Where neither the model nor a flag states a context, the server's own holds.
        self._max_context = settings.engine.max_context or profile.context_length
        config = stated_text_config(checkpoint)
        self._stated_vocab_size: int = config.get("vocab_size") or len(self._tokenizer)
        self.vocab_size = self.cache_tokens = 0
        self.features: tuple[str, ...] = ()
        # One silent request ends alone, but later than a server on which all are silent.
        self._client = Client(url, key, silent_seconds=2 * self._arguments.stall_seconds)
        self.quantization = ""
        self._source = ""
        self._server: RemoteServer
        self._grammars: Grammars
        self._is_up = False
        self._lost = asyncio.Event()
        self._waiting = FairQueue[Submit]()
        self._arrivals: dict[int, float] = {}
        self._waits: dict[int, float] = {}
        """How long each running sequence has waited here, until its first output reports that."""
        self._running: dict[int, tuple[str, asyncio.Task[None]]] = {}
        """Each sequence's tenant and task."""
        self._tasks: set[asyncio.Task[None]] = set()
        """A task outlives its sequence while it closes its stream."""
        self._outputs: list[Output] = []
        self._changed = asyncio.Event()

    @property
    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting))

    @property
    def is_full(self) -> bool:
        return len(self._running) >= (self._arguments.max_num_seqs or self._server.max_num_seqs)

    def check(self) -> None:
        """Do nothing: the flags have been checked, and the server may come up later."""

    async def start(self) -> None:
        """Wait for the server. Raise if it is not one that can serve the model."""
        await self._join(waits_out=(ServerError,))

    async def rejoin(self) -> None:
        """Wait until the server is back with the model, whatever runs there meanwhile."""
        await self._join(waits_out=(ServerError, SetupError))

    async def wait_until_lost(self) -> None:
        """Check the server's health until it dies or hangs."""
        progress, silent_ticks = self._client.progress, 0
        while self._is_up:
            await self._check_health()
            await wait_at_most(_TICK_SECONDS, self._lost.wait())
            progress, before = self._client.progress, progress
            silent_ticks = silent_ticks + 1 if self._running and progress == before else 0
            limit = self._arguments.stall_seconds
            if silent_ticks * _TICK_SECONDS > limit:
                self._lose(f"it has work, and gave no token for {limit:g} seconds")

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._client.aclose()

    def close(self) -> None:
        """Do nothing: the server is not ours to end."""

    def submit(self, submit: Submit) -> None:
        if self._is_up:
            self._waiting.add(submit.id, submit.tenant, submit)
            self._arrivals[submit.id] = time.monotonic()
            self._admit()
        else:
            self._outputs.append(Output(submit.id, finish="busy"))
        self._changed.set()

    def cancel(self, submit_id: int) -> None:
        self._abort(Output(submit_id, finish="cancelled"))

    async def steps(self) -> AsyncIterator[list[Output]]:
        while True:
            await self._changed.wait()
            self._changed.clear()
            outputs, self._outputs = self._outputs, []
            yield outputs

    async def _join(self, waits_out: tuple[type[Exception], ...]) -> None:
        logged = None
        while not self._is_up:
            try:
                await self._connect()
            except waits_out as error:
                if str(error) != logged:
                    log.warning("Waiting for the server at %s: %s", self._client.url, error)
                logged = str(error)
                is_mismatch = isinstance(error, SetupError)
                await asyncio.sleep(_MISMATCH_SECONDS if is_mismatch else _TICK_SECONDS)

    async def _connect(self) -> None:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                server = await connect(
                    self._client,
                    self._tokenizer,
                    kind=self._profile.kind,
                    vocab_size=self._stated_vocab_size,
                    arguments=self._arguments,
                )
        except TimeoutError:
            raise ServerError(f"no answer within {_CONNECT_SECONDS} seconds") from None
        if self._source not in ("", server.source):
            raise SetupError(
                f"it now runs {server.source}, and ran {self._source} before. If that is the same "
                "model, start this worker again."
            )
        if self._profile.kind == "generation" and server.vocab_size != self.vocab_size:
            self._grammars = await asyncio.to_thread(Grammars, self._profile, server.vocab_size)
        lacks = server.lacks | (set() if self._arguments.server_seeds else {"seed"})
        self.features = tuple(name for name in STANDARD_FEATURES if name not in lacks)
        self.context_length = min(server.context_length, self._max_context or server.context_length)
        self.vocab_size, self.cache_tokens = server.vocab_size, server.cache_tokens
        self.quantization = server.quantization
        self._server = server
        self._source = server.source
        self._is_up = True
        self._lost.clear()
        log.info(
            "Using the %s server at %s, with a context of %d tokens",
            server.kind,
            self._client.url,
            self.context_length,
        )

    async def _check_health(self) -> None:
        seconds = self._arguments.health_seconds
        try:
            async with asyncio.timeout(seconds):
                await self._client.get_text("/health")
        except (ServerError, SetupError) as error:
            self._lose(str(error))
        except TimeoutError:
            self._lose(f"it did not answer a health check within {seconds:g} seconds")

    def _lose(self, reason: str) -> None:
        """Stop using the server, and hand every sequence back to its gateway."""
        if self._is_up:
            log.warning("Lost the server at %s: %s", self._client.url, reason)
            self._is_up = False
            self._lost.set()
            for submit_id in [*(submit.id for submit in self._waiting), *self._running]:
                self._abort(Output(submit_id, finish="lost"))

    def _admit(self) -> None:
        while self._waiting and not self.is_full:
            submit = self._waiting.pop(Counter(tenant for tenant, _ in self._running.values()))
            self._waits[submit.id] = time.monotonic() - self._arrivals.pop(submit.id)
            task = asyncio.create_task(self._serve(submit))
            self._running[submit.id] = submit.tenant, task
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, submit: Submit) -> None:
        try:
            await self._run(submit)
        except InvalidRequest as error:
            self._emit(Output(submit.id, finish="invalid", error=str(error)))
        except ServerError as error:
            await self._handle_failure(submit, error)
        except SetupError as error:
            self._lose(str(error))
        except Exception:
            log.exception("The remote engine failed on a request")
            problem = "The worker could not use its server's reply."
            self._emit(Output(submit.id, finish="error", error=problem))

    async def _run(self, submit: Submit) -> None:
        if self._profile.kind == "embedding":
            self._emit(_embedding_output(submit.id, await self._server.embed(submit.prompt_ids)))
            return
        matcher = None
        if submit.grammar:
            matcher = await asyncio.to_thread(self._grammars.matcher, submit)
        await RemoteSequence(self._server, submit, matcher, self._emit).run()

    async def _handle_failure(self, submit: Submit, error: ServerError) -> None:
        if error.status == 429:
            self._emit(Output(submit.id, finish="busy"))
        elif error.is_refusal:
            # The server's own words may hold its paths.
            log.warning("The server refused a request: %s", error)
            problem = f"The {self._server.kind} server refused this. The worker's log says why."
            self._emit(Output(submit.id, finish="invalid", error=problem))
        elif error.status in (401, 403, 404):  # It has another key or model now.
            self._lose(str(error))
        else:
            # Checked first, or the gateway might send the sequence straight back to a dead server.
            await self._check_health()
            if self._is_up:
                log.warning("A request to the server failed, and will be resumed: %s", error)
                self._emit(Output(submit.id, finish="lost"))

    def _abort(self, output: Output) -> None:
        """End a sequence with this output, unless it has ended."""
        if self._waiting.remove(output.id):
            del self._arrivals[output.id]
            self._outputs.append(output)
            self._changed.set()
        elif output.id in self._running:
            self._running[output.id][1].cancel()  # A server drops a request whose client has left.
            self._emit(output)

    def _emit(self, output: Output) -> None:
        if output.id in self._running:
            output.queue_seconds = (output.queue_seconds or 0) + self._waits.pop(output.id, 0)
            self._outputs.append(output)
            self._changed.set()
            if output.finish:
                del self._running[output.id]
                self._admit()


def _embedding_output(submit_id: int, vector: list[float]) -> Output:
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in vector):
        return Output(submit_id, finish="error", error="The server's embedding is not numbers.")
    return Output(submit_id, finish="stop", embedding=array("f", vector).tobytes())
