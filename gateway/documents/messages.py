"""The messages between a gateway and its readers of documents. Each is one line of JSON."""

from msgspec import Struct


class ReadRequest(Struct, frozen=True):
    """A file, and how much may be made of it."""

    data: bytes
    max_pages: int
    max_pictures: int | None
    """None for a model that cannot see."""
    max_bytes: int
    """Of its text and pictures together."""


class Picture(Struct, frozen=True):
    jpeg: bytes


class Document(Struct, frozen=True, tag=True):
    """A file's texts, and the JPEG of each page that has none, in reading order."""

    parts: list[str | Picture]
    has_unread_images: bool = False

    @property
    def size(self) -> int:
        return sum(len(part if isinstance(part, str) else part.jpeg) for part in self.parts)


class DocumentRefusal(Struct, frozen=True, tag=True):
    """Why a file cannot be used, as the end of a sentence."""

    reason: str


Answer = Document | DocumentRefusal


class Unreadable(Exception):
    """Ends the reading of a file. Its message is the `reason`."""


def check_size(size: int, request: ReadRequest) -> None:
    if size > request.max_bytes:
        raise Unreadable(
            f"its content has more than {request.max_bytes} bytes, the limit (--max-body-bytes)"
        )
