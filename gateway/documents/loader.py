"""Has a helper process read a document, and remembers the result for the chat's next turn."""

import logging
from collections.abc import Awaitable, Callable

import msgspec
from cachetools import LRUCache

from corral.errors import HelperFailed
from corral.gateway.documents.messages import Answer, DocumentRefusal, ReadRequest
from corral.runtime.fair_semaphore import FairSemaphore
from corral.runtime.helpers import Crashed, Helpers, TooCostly
from corral.runtime.threads import Threads
from corral.settings import Limits

log = logging.getLogger(__name__)

_HELPERS, _HELPERS_PER_TENANT = 2, 1
# Only a helper that gets no CPU at all takes this much longer than its limit.
_PATIENCE_SECONDS = 120
_CACHE_BYTES = 2**27
_decode_answer: Callable[[bytes], Answer] = msgspec.json.Decoder(Answer).decode


class DocumentLoader:
    """Reads documents. No caller can tell by the time it takes which files another has sent."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._slots = FairSemaphore(_HELPERS, per_tenant=_HELPERS_PER_TENANT)
        seconds = limits.max_document_seconds
        self._helpers = Helpers(
            "corral.gateway.documents.reader", str(seconds), patience=_PATIENCE_SECONDS + seconds
        )
        self._answers = LRUCache[tuple[str, str, bool], Answer](_CACHE_BYTES, getsizeof=_size_of)

    async def load(
        self, name: str, file: Callable[[], Awaitable[bytes]], threads: Threads, *, can_see: bool
    ) -> Answer:
        """Return a file's content, or why it has none. `name` stands for exactly those bytes."""
        key = threads.tenant, name, can_see
        if answer := self._answers.get(key):
            return answer
        async with self._slots.turn(threads.tenant):
            answer = self._answers.get(key) or await self._read(await file(), threads, can_see)
        self._answers[key] = answer
        return answer

    async def aclose(self) -> None:
        await self._helpers.aclose()

    async def _read(self, data: bytes, threads: Threads, can_see: bool) -> Answer:
        limits = self._limits
        max_pictures = limits.max_images if can_see else None
        request = ReadRequest(data, limits.max_document_pages, max_pictures, limits.max_body_bytes)
        threads = threads.for_size(len(data))
        question = await threads.run_unless_small(lambda: msgspec.json.encode(request))
        try:
            async with self._helpers.borrow() as helper:
                return await helper.ask(question, _decode_answer)
        except TooCostly:
            return DocumentRefusal(
                f"reading it takes more than 2 GiB or {limits.max_document_seconds:g} seconds "
                "(--max-document-seconds)"
            )
        except (Crashed, OSError) as crash:
            log.error("The reader of documents crashed: %s", crash)
            raise HelperFailed(
                "The gateway's reader of documents crashed. Its log has the cause."
            ) from None


def _size_of(answer: Answer) -> int:
    return min(500 + (0 if isinstance(answer, DocumentRefusal) else answer.size), _CACHE_BYTES)
