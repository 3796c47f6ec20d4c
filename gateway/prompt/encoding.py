"""Renders and tokenizes a prompt, on the event loop if that is quick and else in a thread."""

import contextlib
import functools
from dataclasses import dataclass, replace

from corral.errors import InvalidRequest
from corral.gateway.prompt.conversation import Conversation
from corral.gateway.prompt.model import Model
from corral.gateway.threads import SMALL_REQUEST_BYTES, run_in_thread
from corral.settings import Limits

_EVENT_LOOP_SECONDS = 0.002


@dataclass(frozen=True)
class Prompt:
    """A prompt's token ids, and how an answer joins on to them."""

    ids: list[int]
    continued: bool
    """The answer goes on with the prompt's text, rather than starting a turn of its own."""
    text: str | None = None
    """The prompt as the client wrote it, if it did."""


async def encode_chat(
    model: Model, conversation: Conversation, limits: Limits, request_bytes: int
) -> list[int]:
    """Return the token ids of a conversation's prompt."""
    text = None
    if request_bytes < SMALL_REQUEST_BYTES:
        with contextlib.suppress(InvalidRequest):  # The template may only need more time.
            text = model.chat_text(conversation, _for_the_event_loop(limits))
    if text is None:
        return await run_in_thread(request_bytes, lambda: model.chat_ids(conversation, limits))
    if model.tokenizer.is_quick_with(text):
        return model.tokenizer.encode(text)
    return await run_in_thread(request_bytes, lambda: model.tokenizer.encode(text))


@functools.cache
def _for_the_event_loop(limits: Limits) -> Limits:
    seconds = min(limits.max_template_seconds, _EVENT_LOOP_SECONDS)
    return replace(limits, max_template_seconds=seconds)
