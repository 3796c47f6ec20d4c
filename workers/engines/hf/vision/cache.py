"""Encodes images beside the running batch, and keeps them for later turns."""

import asyncio

from cachetools import LRUCache

from corral.protocol.wire import Image, Submit
from corral.runtime.fair_semaphore import FairSemaphore
from corral.workers.engines.hf.thread import TensorThread
from corral.workers.engines.hf.vision.encoder import VisionEncoder
from corral.workers.engines.hf.vision.prompt import EncodedImage, PromptImages


class ImageCache:
    """Encoded images, in the host's memory. As with prefixes, only equal salts share one."""

    def __init__(
        self, encoder: VisionEncoder, size: int, running: int, threads: int | None
    ) -> None:
        self._encoder = encoder
        self._threads = threads
        self._encoded = LRUCache[tuple[str, str], EncodedImage](
            size, getsizeof=lambda image: image.embeddings.nbytes
        )
        self._one_at_a_time = asyncio.Lock()
        # A submit keeps its images whatever the cache drops, so a long queue must not have any.
        self._places = FairSemaphore(running)
        self._holders: dict[int, str] = {}
        """The tenant of each submit that has a place."""

    @property
    def is_full(self) -> bool:
        return self._places.has_waiters

    async def acquire(self, submit: Submit) -> PromptImages:
        """Return a submit's images. Call `release` when it has ended, even if this raises."""
        await self._places.acquire(submit.tenant)
        self._holders[submit.id] = submit.tenant
        # Hits first, or in a chat that outgrows the cache each image would push out the next.
        found = {i.digest: self._encoded.get((submit.cache_salt, i.digest)) for i in submit.images}
        encoded = []
        for image in submit.images:
            found[image.digest] = each = found[image.digest] or await self._encode(submit, image)
            encoded.append(each)
        return PromptImages(submit.images, encoded)

    def release(self, submit_id: int) -> None:
        if submit_id in self._holders:
            self._places.release(self._holders.pop(submit_id))

    async def _encode(self, submit: Submit, image: Image) -> EncodedImage:
        await self._one_at_a_time.acquire()
        # A thread cannot be stopped, so a cancelled request must not let the next one start.
        return await asyncio.shield(self._encode_and_unlock(submit, image))

    async def _encode_and_unlock(self, submit: Submit, image: Image) -> EncodedImage:
        key = submit.cache_salt, image.digest
        span_ids = submit.prompt_ids[image.start : image.end]
        try:
            if not (encoded := self._encoded.get(key)):
                # A thread for this image alone, because one that stays would slow the engine's.
                thread = TensorThread(self._threads)
                encoded = await thread.run(self._encoder.encode, image.data, span_ids)
                if encoded.embeddings.nbytes <= self._encoded.maxsize:
                    self._encoded[key] = encoded
            return encoded
        finally:
            self._one_at_a_time.release()
