"""Renders and tokenizes a prompt, on the event loop if that is quick and else in a thread."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from corral.errors import InvalidRequest
from corral.gateway.prompt.conversation import Conversation, LoadedImage
from corral.gateway.prompt.model import Model, Parts
from corral.model.tokenizer import Tokenizer, find_ids
from corral.protocol.wire import Image
from corral.runtime.threads import Threads
from corral.settings import Limits

T = TypeVar("T")

_EVENT_LOOP_SECONDS = 0.002


@dataclass(frozen=True)
class Prompt:
    """A prompt's token ids, and how an answer joins on to them."""

    ids: list[int]
    continued: bool
    """The answer goes on with the prompt's text, rather than starting a turn of its own."""
    text: str | None = None
    """The prompt as the client wrote it, if it did."""
    images: tuple[Image, ...] = ()


async def encode_chat(
    model: Model,
    conversation: Conversation,
    limits: Limits,
    threads: Threads,
    gather: Callable[[Parts], T],
) -> T:
    """Return what `gather` makes of the token ids of a conversation's prompt."""
    text = None
    if threads.is_small:
        with contextlib.suppress(InvalidRequest):  # The template may only need more time.
            text = model.chat_text(conversation, _for_the_event_loop(limits))
    if text is None:
        return await threads.run(lambda: gather(model.chat_parts(conversation, limits)))
    parts = model.rendered_parts(conversation, text)
    if model.tokenizer.is_quick_with(text):
        return gather(parts)
    return await threads.run(lambda: gather(parts))


def count(parts: Parts) -> int:
    """Return the number of ids, without holding them all."""
    return sum(map(len, parts))


@functools.cache
def _for_the_event_loop(limits: Limits) -> Limits:
    seconds = min(limits.max_template_seconds, _EVENT_LOOP_SECONDS)
    return replace(limits, max_template_seconds=seconds)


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
