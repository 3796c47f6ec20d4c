"""Encodes images beside the running batch, and keeps them for later turns."""

import asyncio

from cachetools import LRUCache

from corral.protocol.wire import Image, Submit
from corral.workers.engines.hf.images import EncodedImage, PromptImages
from corral.workers.engines.hf.thread import TensorThread
from corral.workers.engines.hf.vision import VisionEncoder


class ImageCache:
    """Encoded images, in the host's memory. As with prefixes, only equal salts share one."""

    def __init__(self, encoder: VisionEncoder, max_bytes: int, threads: int | None) -> None:
        self._encoder = encoder
        self._threads = threads
        self._encoded = LRUCache[tuple[str, str], EncodedImage](
            max_bytes, getsizeof=lambda image: image.embeddings.nbytes
        )
        self._one_at_a_time = asyncio.Lock()

    async def images_of(self, submit: Submit) -> PromptImages:
        return PromptImages(submit.images, [await self._get(submit, i) for i in submit.images])

    async def _get(self, submit: Submit, image: Image) -> EncodedImage:
        if encoded := self._encoded.get((submit.cache_salt, image.digest)):
            return encoded
        await self._one_at_a_time.acquire()
        # A thread cannot be stopped, so a cancelled request must not let the next one start.
        return await asyncio.shield(self._encode_and_unlock(submit, image))

    async def _encode_and_unlock(self, submit: Submit, image: Image) -> EncodedImage:
        key, span_ids = (
            (submit.cache_salt, image.digest),
            submit.prompt_ids[image.start : image.end],
        )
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
