"""The HF engine's loop: schedule a step, launch it, and deliver the outputs of the one before."""

import asyncio
import logging
from collections.abc import AsyncIterator

from corral.errors import InvalidRequest
from corral.model.adapters import open_adapter, parse_pairs
from corral.model.checkpoint import Checkpoint
from corral.model.lora import AdapterError
from corral.model.tokenizer import load_tokenizer
from corral.protocol.features import STANDARD_FEATURES
from corral.protocol.profile import Profile
from corral.protocol.wire import Adapter, Load, Output, Submit
from corral.settings import WorkerSettings
from corral.workers.engines.adapters import AdapterCache, AdapterLimits, unable_output
from corral.workers.engines.base import choose_context
from corral.workers.engines.hf.lora.layers import HfAdapterStore
from corral.workers.engines.hf.models.loading import ModelLoader
from corral.workers.engines.hf.models.selection import check_options
from corral.workers.engines.hf.options import HfOptions
from corral.workers.engines.hf.runner.memory import count_adapter_bytes
from corral.workers.engines.hf.scheduling.sequence import Sequence
from corral.workers.engines.hf.startup import Loaded, load
from corral.workers.engines.hf.thread import TensorThread
from corral.workers.engines.hf.vision.cache import ImageCache
from corral.workers.sampling.grammar import Grammars

log = logging.getLogger(__name__)


class HfEngine:
    """The engine that generates text with a transformers model, in continuous batches.

    Bookkeeping runs on the event loop and tensors on one thread, so nothing needs a lock.
    """

    name = "hf"
    features = (*STANDARD_FEATURES, "adapters")

    def __init__(self, checkpoint: Checkpoint, profile: Profile, settings: WorkerSettings) -> None:
        self._checkpoint = checkpoint
        self._profile = profile
        self._tokenizer = load_tokenizer(profile.tokenizer)
        """Held from when the profile was read, for the grammars."""
        self._settings = settings
        self._options = HfOptions.parse(settings.engine.engine_arg)
        self.context_length = choose_context(profile, settings.engine.max_context)
        self.vocab_size = self.cache_tokens = 0
        self.load = Load()
        self._thread = TensorThread(settings.engine.threads)
        self._images: ImageCache | None = None
        self._sequences: dict[int, Sequence] = {}
        self._preparing: dict[int, asyncio.Task[None]] = {}
        """The submits that wait for their grammar, images or adapter."""
        self._never_started: list[Output] = []
        self._cancelled: set[int] = set()
        self._has_work = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return self._scheduler.is_full or bool(self._images and self._images.is_full)

    @property
    def is_downloading(self) -> bool:
        return bool(self._adapters.downloads)

    def check(self) -> None:
        loader = ModelLoader(self._checkpoint, self._settings)
        check_options(self._options, loader.device, self._settings.engine.quantize)
        if self._checkpoint.commit is None:
            loader.check_tensors()

    async def start(self) -> None:
        loaded = await self._thread.run(
            load, self._checkpoint, self._settings, self._options, self.context_length
        )
        self._pipeline, self._scheduler = loaded.pipeline, loaded.scheduler
        self.context_length, self.vocab_size = loaded.context_length, loaded.vocab_size
        self.cache_tokens = loaded.cache_tokens
        self._grammars = await asyncio.to_thread(Grammars, self._profile, self.vocab_size)
        await self._start_adapters(loaded)
        if loaded.vision:
            size, threads = self._options.image_cache_bytes, self._settings.engine.threads
            self._images = ImageCache(loaded.vision, size, self._scheduler.max_running, threads)
            self.features = (*self.features, "images")

    def close(self) -> None:
        """Do nothing: this engine holds nothing outside the process."""

    def submit(self, submit: Submit) -> None:
        if submit.grammar is None and submit.adapter is None and not submit.images:
            self._add(Sequence(submit))
        else:
            self._preparing[submit.id] = asyncio.create_task(self._prepare(submit))

    def cancel(self, submit_id: int) -> None:
        if task := self._preparing.pop(submit_id, None):
            task.cancel()
            self._end_early(Output(submit_id, finish="cancelled"))
        else:
            self._cancelled.add(submit_id)

    async def steps(self) -> AsyncIterator[list[Output]]:
        while True:
            if self._never_started:
                ended, self._never_started = self._never_started, []
                self._count_load()
                yield ended
            if not (self._sequences or self._never_started):
                self._has_work.clear()
                await self._has_work.wait()
            cancelled, self._cancelled = self._cancelled & self._sequences.keys(), set()
            if cancelled:
                yield self._finish([Output(key, finish="cancelled") for key in cancelled])
            elif self._sequences:
                chunks = self._pipeline.schedule()
                self._count_load()
                yield self._finish(await self._thread.run(self._pipeline.advance, chunks))

    async def _start_adapters(self, loaded: Loaded) -> None:
        settings, layers = self._settings.adapters, loaded.layers
        room = count_adapter_bytes(settings, layers.device, loaded.spare_bytes)
        self._own_embeddings = layers.whole.embeddings
        store = HfAdapterStore(layers, self._thread)
        self._adapters = AdapterCache(store, self._checkpoint, AdapterLimits(room))
        for name, source in parse_pairs(settings.lora).items():
            adapter = (await asyncio.to_thread(open_adapter, name, source))[0]
            await self._adapters.try_out(adapter)

    def _add(self, sequence: Sequence) -> None:
        self._sequences[sequence.submit.id] = sequence
        self._scheduler.add(sequence)
        self._has_work.set()

    async def _prepare(self, submit: Submit) -> None:
        """Add a sequence once its images, its grammar and its adapter are ready.

        That work is done in other threads, so that the batch goes on.
        """
        try:
            images = await self._images.acquire(submit) if self._images and submit.images else None
            if submit.grammar is None:
                sequence = Sequence(submit, images=images)
            else:
                sequence = await asyncio.to_thread(
                    lambda: Sequence(submit, self._grammars.matcher(submit), images)
                )
            if submit.adapter:
                await self._adapters.acquire(submit.adapter)
                self._check_images(submit, submit.adapter)
            self._add(sequence)
        except InvalidRequest as error:
            self._end_early(Output(submit.id, finish="invalid", error=str(error)))
        except AdapterError as error:
            self._end_early(unable_output(submit, error))
        except Exception:  # Every submit must end, whatever went wrong with it.
            log.exception("Cannot prepare a sequence")
            problem = "The worker could not start this answer. Its log has the cause."
            self._end_early(Output(submit.id, finish="error", error=problem))
        del self._preparing[submit.id]

    def _check_images(self, submit: Submit, held: Adapter) -> None:
        # The markers within an image are embedded with it, once for all adapters.
        if submit.images and held.digest in self._own_embeddings:
            self._adapters.release(held)
            raise InvalidRequest(
                f"The adapter {held.name} has embeddings of its own, and so takes no images."
            )

    def _end_early(self, output: Output) -> None:
        if self._images:
            self._images.release(output.id)
        self._never_started.append(output)
        self._has_work.set()

    def _finish(self, outputs: list[Output]) -> list[Output]:
        for output in outputs:
            if output.finish:
                sequence = self._sequences.pop(output.id)
                self._scheduler.remove(sequence)
                if self._images:
                    self._images.release(output.id)
                if sequence.submit.adapter:
                    self._adapters.release(sequence.submit.adapter)
        self._count_load()
        return outputs

    def _count_load(self) -> None:
        load = self._scheduler.load
        self.load = Load(load.running, load.waiting + len(self._preparing), load.preemptions)
