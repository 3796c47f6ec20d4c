"""Gives a conversation its images' files and expansions, within the request's limits."""

from dataclasses import replace

from corral.errors import InvalidRequest
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.gateway.images.sources import is_data_url
from corral.gateway.prompt.content import ImagePart
from corral.gateway.prompt.conversation import Conversation


async def with_images(
    context: RequestContext, pool: Pool, conversation: Conversation
) -> Conversation:
    """Return the conversation with its images loaded. A request loads each URL once."""
    if not (parts := conversation.image_parts()):
        return conversation
    if not pool.model.can_see:
        raise _text_only(context, pool, parts[0])
    context.limits.check("max_images", "messages", len(parts), "images")
    loaded = context.images.setdefault(pool.model.revision, {})
    for part in parts:
        if part.url not in loaded:
            room = context.limits.max_body_bytes - context.size
            image = await context.services.images.load(part, pool.model, context.threads, room)
            context.size += 0 if is_data_url(part.url) else len(image.data)
            loaded[part.url] = image
    return replace(conversation, images=loaded)


def _text_only(context: RequestContext, pool: Pool, part: ImagePart) -> InvalidRequest:
    fleet = context.services.fleet
    seeing = [each.name for each in context.models.all() if fleet.takes_images(each)]
    others = f"These can see: {', '.join(seeing)}." if seeing else "No served model can see."
    return InvalidRequest(
        f"{part.param} is an image, and {pool.name} takes only text. {others}", param=part.param
    )
