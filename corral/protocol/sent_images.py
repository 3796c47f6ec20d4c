"""Keeps an image from crossing a link again with each answer and each turn that has it."""

from cachetools import LRUCache
from msgspec.structs import replace

from corral.protocol.wire import Image, Submit

# Part of the protocol: both ends must forget the same images.
_REMEMBERED_BYTES = 2**26


class SentImages:
    """The files that have lately crossed one connection.

    Each end has one, and shows it every submit in the order of sending, so the two hold the same.
    """

    def __init__(self) -> None:
        self._files = LRUCache[str, bytes](_REMEMBERED_BYTES, getsizeof=len)

    def strip(self, submit: Submit) -> Submit:
        """Return a submit to send, without the files that the worker has."""
        images = [replace(each, data=b"") if self._recall(each) else each for each in submit.images]
        return replace(submit, images=tuple(images))

    def restore(self, submit: Submit) -> Submit:
        """Return a submit that was received, with all its files."""
        images = [replace(each, data=self._recall(each) or each.data) for each in submit.images]
        return replace(submit, images=tuple(images))

    def _recall(self, image: Image) -> bytes | None:
        """Return the image's file if it is remembered, and else remember it."""
        data = self._files.get(image.digest)
        if data is None and len(image.data) <= _REMEMBERED_BYTES:
            self._files[image.digest] = image.data
        return data
