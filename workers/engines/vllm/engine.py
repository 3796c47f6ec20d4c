"""Turns vLLM's one stream for each request into one stream of steps."""

import asyncio
import contextlib
import gc
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from vllm.exceptions import GracefulHTTPError, VLLMValidationError

from corral.errors import InvalidRequest, SetupError, first_line
from corral.model.adapters import open_adapter, parse_pairs
from corral.model.checkpoint import Checkpoint
from corral.model.lora import AdapterError
from corral.protocol.features import STANDARD_FEATURES
from corral.protocol.profile import Profile
from corral.protocol.wire import Adapter, Load, Output, Submit
from corral.runtime.waiting import wait_at_most
from corral.settings import WorkerSettings
from corral.workers.engines.adapters import AdapterCache, unable_output
from corral.workers.engines.base import choose_context
from corral.workers.engines.vllm import requests
from corral.workers.engines.vllm.adapters import VllmAdapterStore
from corral.workers.engines.vllm.images import Images, can_see
from corral.workers.engines.vllm.loading import (
    can_steer,
    engine_arguments,
    engine_config,
    start_vllm,
)
from corral.workers.engines.vllm.steering import MAX_LOGIT_BIAS, needs_steering

log = logging.getLogger(__name__)


class VllmEngine:
    """The engine that runs a model with vLLM, with one task for each sequence."""

    name = "vllm"
    features = STANDARD_FEATURES

    def __init__(self, checkpoint: Checkpoint, profile: Profile, settings: WorkerSettings) -> None:
        self._checkpoint = checkpoint
        self._profile = profile
        self._ranks = _read_ranks(settings.adapters.lora)
        """Of the adapters that --lora gives."""
        self._arguments = engine_arguments(checkpoint, profile, settings, [*self._ranks.values()])
        self._most_adapter_bytes = settings.adapters.max_lora_bytes
        self._store: VllmAdapterStore | None = None
        self._adapters: AdapterCache | None = None
        self.context_length = choose_context(profile, settings.engine.max_context)
        self.vocab_size = self.cache_tokens = 0
        self._llm: Any = None
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._answering: set[int] = set()
        self._sizes: dict[int, int] = {}
        """The tokens of each sequence so far."""
        self._tenant_counts = Counter[str]()
        """How many sequences each tenant has. The more, the later its next one starts."""
        self._outputs: list[Output] = []
        self._changed = asyncio.Event()

    @property
    def load(self) -> Load:
        """The running and waiting requests. One counts as waiting until its first token."""
        return Load(len(self._answering), len(self._tasks) - len(self._answering))

    @property
    def is_full(self) -> bool:
        """An estimate: vLLM does not tell, and sequences may share blocks."""
        config = self._llm.vllm_config
        # Without our sampler, not every sequence can be resumed.
        if not can_steer(config) or len(self._answering) == len(self._tasks):
            return False
        held = sum(self._sizes[key] for key in self._answering)
        wanted = max(size for key, size in self._sizes.items() if key not in self._answering)
        return (
            len(self._answering) >= config.scheduler_config.max_num_seqs
            or held + wanted > self.cache_tokens
        )

    @property
    def is_downloading(self) -> bool:
        return bool(self._adapters and self._adapters.downloads)

    def check(self) -> None:
        engine_config(self._checkpoint, self._arguments)

    async def start(self) -> None:
        llm = self._llm = await asyncio.to_thread(
            start_vllm, self._checkpoint, self._profile, self._arguments
        )
        self.context_length = min(self.context_length, llm.model_config.max_model_len)
        self.vocab_size = llm.model_config.get_vocab_size()
        cache = llm.vllm_config.cache_config
        self.cache_tokens = (cache.num_gpu_blocks or 0) * cache.block_size
        if self._profile.kind == "generation" and llm.vllm_config.lora_config:
            await self._start_adapters()
        if self._profile.processor_files and can_see(llm):
            self._images = Images(llm)
            self.features = (*self.features, "images")
        gc.freeze()  # Or each full collection would walk all of vLLM, and stall every stream.

    def close(self) -> None:
        if self._llm:
            self._llm.shutdown()
        if self._store:
            self._store.close()

    def submit(self, submit: Submit) -> None:
        self._sizes[submit.id] = len(submit.prompt_ids) + len(submit.resume_ids)
        self._tasks[submit.id] = asyncio.create_task(self._serve(submit))
        self._changed.set()

    def cancel(self, submit_id: int) -> None:
        if task := self._tasks.get(submit_id):
            task.cancel()  # vLLM aborts a request whose reader is cancelled.
            self._emit(Output(submit_id, finish="cancelled"))

    async def steps(self) -> AsyncIterator[list[Output]]:
        while True:
            await wait_at_most(0.25, self._changed.wait())
            if self._llm.errored:
                # Ending the links is what makes gateways move the running requests.
                raise SetupError("vLLM's engine core has died. Its log above has the cause.")
            if self._changed.is_set():
                self._changed.clear()
                outputs, self._outputs = self._outputs, []
                yield outputs

    async def _start_adapters(self) -> None:
        self._store = VllmAdapterStore(self._llm)
        limits = self._store.limits(self._most_adapter_bytes)
        self._adapters = AdapterCache(self._store, self._checkpoint, limits)
        for adapter in self._ranks:
            await self._adapters.try_out(adapter)
        self.features = (*self.features, "adapters")

    @contextlib.asynccontextmanager
    async def _holding(self, adapter: Adapter | None) -> AsyncIterator[Any]:
        """Keep an adapter loaded within the block. Yield what names it to vLLM."""
        if not adapter:
            yield None
            return
        if not (self._adapters and self._store):
            raise AdapterError("vLLM was started for none. Start the worker with --enable-lora.")
        await self._adapters.acquire(adapter)
        try:
            yield self._store.requests[adapter.digest]
        finally:
            self._adapters.release(adapter)

    async def _serve(self, submit: Submit) -> None:
        self._tenant_counts[submit.tenant] += 1
        arrived = time.monotonic()
        try:
            async with self._holding(submit.adapter) as lora:
                waited = time.monotonic() - arrived
                images = await self._images.process(submit) if submit.images else None
                async for output in self._outputs_of(submit, requests.Extras(lora, images)):
                    if output.queue_seconds:
                        output.queue_seconds += waited
                    self._emit(output)
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            if self._llm.errored:
                self._changed.set()
            elif isinstance(cause, AdapterError):
                self._emit(unable_output(submit, cause))
            elif isinstance(cause, GracefulHTTPError):  # Its queue is full, or it is recovering.
                self._emit(Output(submit.id, finish="busy"))
            elif isinstance(cause, InvalidRequest | VLLMValidationError | ValueError):
                self._emit(Output(submit.id, finish="invalid", error=first_line(cause)))
            else:
                log.exception("vLLM failed on a request")
                self._emit(Output(submit.id, finish="error", error="vLLM failed on this request."))
        finally:
            self._tenant_counts -= Counter([submit.tenant])

    def _outputs_of(self, submit: Submit, extras: requests.Extras) -> AsyncIterator[Output]:
        if self._profile.kind != "generation":
            return requests.pool(self._llm, submit)
        if not can_steer(self._llm.vllm_config) and (
            needs_steering(submit) or requests.scores_afterwards(submit) or not submit.max_tokens
        ):
            raise InvalidRequest(
                "With speculative decoding, this vLLM's model runner takes no seed, no scoring, no "
                "logprobs with a constraint, no checkpoint's rules for runs of tokens, and at most "
                f"{MAX_LOGIT_BIAS} entries in logit_bias."
            )
        if not submit.max_tokens:
            return requests.score(self._llm, submit, extras)
        return requests.generate(self._llm, submit, extras, self._tenant_counts[submit.tenant])

    def _emit(self, output: Output) -> None:
        self._outputs.append(output)
        self._changed.set()
        if output.finish:
            del self._tasks[output.id], self._sizes[output.id]
            self._answering.discard(output.id)
        else:
            self._answering.add(output.id)
            self._sizes[output.id] += len(output.token_ids)


def _read_ranks(pairs: list[str]) -> dict[Adapter, int]:
    opened = (open_adapter(name, source) for name, source in parse_pairs(pairs).items())
    return {adapter: lora.rank for adapter, lora, _ in opened}
