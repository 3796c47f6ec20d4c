"""A tokenized prompt: its ids, their count, and where its images are among them."""

from collections.abc import Iterable
from dataclasses import dataclass

from corral.errors import InvalidRequest
from corral.gateway.prompt.conversation import LoadedImage
from corral.gateway.prompt.model import Parts
from corral.model.tokenizer import Tokenizer, find_ids
from corral.protocol.wire import Image


@dataclass(frozen=True)
class Prompt:
    """A prompt's token ids, and how an answer joins on to them."""

    ids: list[int]
    continued: bool
    """The answer goes on with the prompt's text, rather than starting a turn of its own."""
    text: str | None = None
    """The prompt as the client wrote it, if it did."""
    images: tuple[Image, ...] = ()


def count(parts: Parts) -> int:
    """Return the number of ids, without holding them all."""
    return sum(map(len, parts))


def locate_images(
    ids: list[int], images: Iterable[LoadedImage], tokenizer: Tokenizer
) -> tuple[Image, ...]:
    """Return the images with their spans, given in the order in which the prompt has them.

    A span goes from the first marker of an expansion to the last. Any text outside those may have
    merged with its neighbours.
    """
    markers = set(tokenizer.marker_ids.values())
    located, end = [], 0
    for image in images:
        own = tokenizer.encode(image.expansion)
        places = [at for at, token_id in enumerate(own) if token_id in markers]
        span = own[places[0] : places[-1] + 1] if places else []
        placeholder = tokenizer.marker_ids.get(image.placeholder)
        if placeholder is None or not span or (start := find_ids(span, ids, end)) is None:
            raise InvalidRequest(
                f"The model's tokenizer has no special token for {image.placeholder}, which its "
                "processor writes for an image.",
                param="model",
            )
        end = start + len(span)
        located.append(Image(image.digest, start, end, placeholder, image.data))
    return tuple(located)
