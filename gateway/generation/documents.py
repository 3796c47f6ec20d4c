"""Replaces a conversation's documents with their text, within the request's limits."""

import base64
import hashlib
from dataclasses import replace
from functools import partial

from corral.errors import InvalidRequest, quote
from corral.gateway.documents.messages import Answer, DocumentRefusal, Picture
from corral.gateway.generation.context import RequestContext
from corral.gateway.images.sources import is_data_url, read_data_url
from corral.gateway.prompt.conversation import (
    Content,
    ContentItem,
    Conversation,
    DocumentPart,
    ImagePart,
    Message,
    as_document,
    join_contents,
    parts_of,
)
from corral.gateway.storage.files import find_file, read_file


async def with_documents(
    context: RequestContext, conversation: Conversation, *, can_see: bool
) -> Conversation:
    """Return the conversation with texts, and pictures of scans, in place of its documents."""
    if not (parts := conversation.document_parts()):
        return conversation
    context.limits.check("max_documents", "messages", len(parts), "documents")
    await context.check_quotas()
    contents = {}
    for part in parts:
        key = part.param, can_see  # A request that drops old turns comes here many times.
        if key not in context.documents:
            context.documents[key] = await _content_of(context, part, can_see)
        contents[part.param] = context.documents[key]

    def without_documents(message: Message) -> Message:
        if isinstance(message.content, str):
            return message
        items = [
            contents[each.param] if isinstance(each, DocumentPart) else each
            for each in parts_of(message.content)
        ]
        return replace(message, content=join_contents("\n", items))

    return replace(conversation, messages=tuple(map(without_documents, conversation.messages)))


async def _content_of(context: RequestContext, part: DocumentPart, can_see: bool) -> Content:
    read = _read_stored if part.file_id else _read_inline
    title, answer = await read(context, part, can_see)
    if isinstance(answer, DocumentRefusal):
        raise _unusable(part, title, answer.reason)
    if answer.has_unread_images:
        context.ignore([f"{part.param}.images"])
    # An inline file is part of the body, so this counts only what reading it has added.
    context.size += max(answer.size - len(part.url), 0)
    context.limits.check("max_body_bytes", "The request", context.size, "bytes with its documents")

    def as_content() -> Content:
        items = [_item(each, part) for each in answer.parts]
        return as_document(items, title=title, context=part.context)

    return await context.threads.run_unless_small(as_content)


def _item(content: str | Picture, part: DocumentPart) -> ContentItem:
    if isinstance(content, str):
        return content
    return ImagePart(
        f"data:image/jpeg;base64,{base64.b64encode(content.jpeg).decode()}", part.param
    )


async def _read_stored(
    context: RequestContext, part: DocumentPart, can_see: bool
) -> tuple[str, Answer]:
    """Return a stored file's title and content. It must still be there, even if that is cached."""
    database = context.database
    row = await database.read(find_file, context.owner, part.file_id, f"{part.param}.file_id")
    context.limits.check("max_document_bytes", part.param, row.size, "bytes")

    async def file() -> bytes:
        return b"".join([each async for each in read_file(database, row.id, row.size)])

    answer = await context.services.documents.load(row.id, file, context.threads, can_see=can_see)
    return part.title or row.name, answer


async def _read_inline(
    context: RequestContext, part: DocumentPart, can_see: bool
) -> tuple[str, Answer]:
    services, limit = context.services, context.limits.max_document_bytes
    try:
        if is_data_url(part.url):
            data = await context.threads.run_unless_small(partial(read_data_url, part.url))
        else:
            data = await services.images.fetcher.fetch(part.url, limit)
    except InvalidRequest as error:
        raise _unusable(part, part.title, str(error)) from None
    context.limits.check("max_document_bytes", part.param, len(data), "bytes or more")
    threads = context.threads.for_size(len(data))
    digest = await threads.run_unless_small(lambda: hashlib.sha256(data).hexdigest())

    async def file() -> bytes:
        return data

    return part.title, await services.documents.load(digest, file, threads, can_see=can_see)


def _unusable(part: DocumentPart, title: str, reason: str) -> InvalidRequest:
    named = f"{quote(title)} in {part.param}" if title else part.param
    return InvalidRequest(f"The file {named} cannot be used: {reason}.", param=part.param)
