"""What the gateway asks of the process that reads images, and what that answers."""

from msgspec import Struct


class ImageRequest(Struct, frozen=True):
    """Asks whether an image is sound, and what it becomes in a prompt of this revision."""

    revision: str
    data: bytes
    files: dict[str, str] | None = None
    """The processor's files, which are sent only after `Unknown`."""


class Expansion(Struct, frozen=True, tag=True):
    """The text that a chat template writes for an image, and the text that replaces it."""

    placeholder: str
    text: str


class Unknown(Struct, frozen=True, tag=True):
    """The process does not hold this revision's processor."""


class ImageRefusal(Struct, frozen=True, tag=True):
    """Why the image cannot be used, or the processor cannot."""

    reason: str
    blames_model: bool = False


Answer = Expansion | Unknown | ImageRefusal
