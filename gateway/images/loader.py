"""Loads an image of a request: gets its file, checks it, and finds what it becomes in a prompt."""

import hashlib
import logging
from collections.abc import Callable

import msgspec
from cachetools import LRUCache

from corral.errors import HelperFailed, InvalidRequest
from corral.gateway.images.messages import Answer, Expansion, ImageRefusal, ImageRequest, Unknown
from corral.gateway.images.sources import Fetcher, is_data_url, read_data_url
from corral.gateway.prompt.conversation import ImagePart, LoadedImage
from corral.gateway.prompt.model import Model
from corral.runtime.fair_semaphore import FairSemaphore
from corral.runtime.helpers import Crashed, Helpers, TooCostly
from corral.runtime.threads import Threads
from corral.settings import ImageSettings, Limits

log = logging.getLogger(__name__)

_HELPERS, _HELPERS_PER_TENANT = 2, 1
_PATIENCE_SECONDS = 180
_CACHE_CHARS = 2**25
_decode_answer: Callable[[bytes], Answer] = msgspec.json.Decoder(Answer).decode


class ImageLoader:
    """Loads images. It remembers those that were sound, as a chat sends them with every turn."""

    def __init__(self, settings: ImageSettings, limits: Limits) -> None:
        self._limits = limits
        self.fetcher = Fetcher(settings)
        self._slots = FairSemaphore(_HELPERS, per_tenant=_HELPERS_PER_TENANT)
        self._helpers = Helpers(
            "corral.gateway.images.reader", str(limits.max_image_pixels), patience=_PATIENCE_SECONDS
        )
        self._expansions = LRUCache[tuple[str, str, str], Expansion](
            _CACHE_CHARS, getsizeof=lambda expansion: min(500 + len(expansion.text), _CACHE_CHARS)
        )

    async def load(self, part: ImagePart, model: Model, threads: Threads, room: int) -> LoadedImage:
        """Return an image that is ready for a prompt. `room` is the most bytes to download."""
        data = await self.file_of(part, threads, room)
        threads = threads.for_size(len(data))
        digest = await threads.run_unless_small(lambda: hashlib.sha256(data).hexdigest())
        key = threads.tenant, model.revision, digest
        if (expansion := self._expansions.get(key)) is None:
            async with self._slots.turn(threads.tenant):
                expansion = self._expansions.get(key) or await self._expand(part, data, model)
                self._expansions[key] = expansion
        return LoadedImage(data, digest, expansion.placeholder, expansion.text)

    async def file_of(self, part: ImagePart, threads: Threads, room: int) -> bytes:
        try:
            if is_data_url(part.url):
                return await threads.run_unless_small(lambda: read_data_url(part.url))
            return await self._download(part.url, room)
        except InvalidRequest as error:
            raise _unusable(part, str(error)) from None

    async def aclose(self) -> None:
        await self._helpers.aclose()

    async def _download(self, url: str, room: int) -> bytes:
        data = await self.fetcher.fetch(url, room)
        if len(data) > room:
            raise InvalidRequest(
                f"with it, the request has more than {self._limits.max_body_bytes} bytes "
                "(--max-body-bytes)"
            )
        return data

    async def _expand(self, part: ImagePart, data: bytes, model: Model) -> Expansion:
        try:
            async with self._helpers.borrow() as helper:
                for files in (None, model.processor_files):
                    question = msgspec.json.encode(ImageRequest(model.revision, data, files))
                    if (answer := await helper.ask(question, _decode_answer)) != Unknown():
                        break
        except TooCostly:
            raise _unusable(part, "the gateway has too little memory to decode it") from None
        except (Crashed, OSError) as crash:
            log.error("The reader of images crashed: %s", crash)
            raise HelperFailed(
                f"The gateway's reader of images crashed on {part.param}. Its log has the cause."
            ) from None
        if isinstance(answer, ImageRefusal) and answer.blames_model:
            raise InvalidRequest(
                f"This gateway cannot give the model images, because {answer.reason}.",
                param=part.param,
            )
        if isinstance(answer, ImageRefusal):
            raise _unusable(part, answer.reason)
        assert isinstance(answer, Expansion)
        return answer


def _unusable(part: ImagePart, reason: str) -> InvalidRequest:
    return InvalidRequest(f"The image {part.param} cannot be used: {reason}.", param=part.param)
