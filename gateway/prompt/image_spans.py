"""Finds each image's tokens in a prompt."""

from collections.abc import Iterable

from corral.errors import InvalidRequest
from corral.gateway.prompt.content import LoadedImage
from corral.model.tokenizer import Tokenizer, find_ids
from corral.protocol.wire import Image


def locate_images(
    ids: list[int], images: Iterable[LoadedImage], tokenizer: Tokenizer
) -> tuple[Image, ...]:
    """Return the images with their spans, given in the order in which the prompt has them.

    A span goes from the first marker of an expansion to the last. Any text outside those may have
    merged with its neighbours.
    """
    located, end, markers = [], 0, set(tokenizer.marker_ids.values())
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
