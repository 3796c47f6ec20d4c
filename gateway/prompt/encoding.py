"""Renders and tokenizes a prompt, on the event loop if that is quick and else in a thread."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from corral.errors import InvalidRequest
from corral.gateway.prompt.conversation import Conversation
from corral.gateway.prompt.model import Model, Parts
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
