"""Gives a conversation its images' files and expansions, within the request's limits."""

from dataclasses import replace

from corral.errors import ContextLengthExceeded, InvalidRequest
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.documents import with_documents
from corral.gateway.images.sources import is_data_url
from corral.gateway.prompt.conversation import Conversation, ImagePart, LoadedImage


async def with_files(
    context: RequestContext, pool: Pool, conversation: Conversation, *, must_fit: bool = False
) -> Conversation:
    """Return the conversation with its documents read and its images loaded.

    A request loads each URL once. With `must_fit`, no further image is loaded once those before it
    have filled the context.
    """
    if not conversation.has_files:
        return conversation
    conversation = await with_documents(context, conversation, can_see=pool.model.can_see)
    if not (parts := conversation.image_parts()):
        return conversation
    if not pool.model.can_see:
        raise _text_only(context, pool, parts[0])
    context.limits.check("max_images", "messages", len(parts), "images")
    loaded = context.images.setdefault(pool.model.revision, {})
    tokens = 0
    for number, part in enumerate(parts):
        if part.url not in loaded:
            if tokens > pool.context_length:
                raise _too_many(pool, number, tokens)
            room = context.limits.max_body_bytes - context.size
            image = await context.services.images.load(part, pool.model, context.threads, room)
            context.size += 0 if is_data_url(part.url) else len(image.data)
            loaded[part.url] = image
        if must_fit and number + 1 < len(parts) and tokens <= pool.context_length:
            tokens += await _fewest_tokens(context, pool, loaded[part.url])
    return replace(conversation, images=loaded)


async def _fewest_tokens(context: RequestContext, pool: Pool, image: LoadedImage) -> int:
    """Return the tokens of an image, less the two that may merge with the text around it."""
    threads = context.threads.for_size(len(image.expansion))
    ids = await threads.run_unless_small(lambda: pool.model.tokenizer.encode(image.expansion))
    return max(len(ids) - 2, 0)


def _too_many(pool: Pool, images: int, tokens: int) -> ContextLengthExceeded:
    return ContextLengthExceeded(
        f"The prompt has at least {tokens} tokens, up to its image number {images}: the maximum "
        f"context length of {pool.name} is {pool.context_length} tokens. Send fewer images."
    )


def _text_only(context: RequestContext, pool: Pool, part: ImagePart) -> InvalidRequest:
    fleet = context.services.fleet
    seeing = [each.name for each in context.models.all() if fleet.takes_images(each)]
    others = f"These can see: {', '.join(seeing)}." if seeing else "No served model can see."
    return InvalidRequest(
        f"{part.param} is an image, and {pool.name} takes only text. {others}", param=part.param
    )
