"""A person's stored chats. A chat is any JSON object, which only its person can read."""

import re
import time
import unicodedata
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

from fastapi import Query
from pydantic import Field, model_validator
from starlette.responses import Response

from corral.errors import quote
from corral.gateway.api.people import chat_store
from corral.gateway.generation.context import RequestContext
from corral.gateway.http.bodies import Body, Int, invalid_field
from corral.gateway.http.replies import encode, json_reply
from corral.gateway.http.routing import Context, new_router

router = new_router("Chats")

_ID = re.compile(r"[\w-][\w.:-]{0,127}", re.ASCII)
_SEARCHED_FIELDS = ("title", "content", "text", "name", "system")
_OPENING_LENGTH = 60
_MAX_LISTED_TITLE = 500
_MAX_TIME = 2**53


class Chat(Body):
    """A chat, with any fields. With a `revision`, it replaces only that one, and 0 means none."""

    revision: Annotated[Int, Field(ge=0)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return data  # A chat comes back as it was sent.

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        return iter(())


class Attachment(Body):
    data: str = Field(description="A text, or a data URL.")


@router.get("/chats")
async def list_chats(
    context: Context, search: Annotated[str, Query(max_length=500)] = ""
) -> Response:
    """List your chats without their messages, or only those that have all the words of `search`."""
    words = _folded(search).split()
    rows = await context.database.read(chat_store.list_chats, _owner(context), words)
    return json_reply({"data": [row._asdict() for row in rows]})


@router.get("/chats/{chat_id}")
async def get_chat(chat_id: str, context: Context) -> Response:
    """Return a chat as it was stored, with its id and its revision."""
    row = await context.database.read(chat_store.get_chat, _owner(context), chat_id)
    head = encode({"id": chat_id, "revision": row.revision})
    if row.document == b"{}":
        return _private_reply(head)
    # The two objects are joined as text, which spares parsing the chat.
    return _private_reply(head[:-1] + b"," + row.document[1:])


@router.put("/chats/{chat_id}")
async def put_chat(chat_id: str, body: Chat, context: Context) -> Response:
    """Store a chat, and return its new revision. An outdated `revision` gets a 409."""
    owner = _owner(context)
    _check_id("chat_id", chat_id)
    chat = await context.threads.run_unless_small(partial(_to_stored, body.model_extra or {}))
    storage = context.services.settings.storage
    revision = await context.database.write(
        chat_store.put_chat, owner, chat_id, chat, body.revision, storage
    )
    return json_reply({"id": chat_id, "revision": revision})


@router.delete("/chats/{chat_id}")
async def delete_chat(chat_id: str, context: Context) -> Response:
    """Delete a chat and its attachments for good."""
    await context.database.write(chat_store.delete_chat, _owner(context), chat_id)
    await context.services.database.wipe_log()
    return json_reply({"id": chat_id, "deleted": True})


@router.get("/chats/{chat_id}/attachments")
async def list_attachments(chat_id: str, context: Context) -> Response:
    """List the ids of a chat's attachments."""
    ids = await context.database.read(chat_store.list_attachments, _owner(context), chat_id)
    return json_reply({"data": [{"id": each} for each in ids]})


@router.get("/chats/{chat_id}/attachments/{attachment_id}")
async def get_attachment(chat_id: str, attachment_id: str, context: Context) -> Response:
    """Return an attachment as it was stored."""
    document = await context.database.read(
        chat_store.get_attachment, _owner(context), chat_id, attachment_id
    )
    return _private_reply(document)


@router.put("/chats/{chat_id}/attachments/{attachment_id}")
async def put_attachment(
    chat_id: str, attachment_id: str, body: Attachment, context: Context
) -> Response:
    """Store a file with a chat, so that it need not be sent again with each new message."""
    owner = _owner(context)
    _check_id("attachment_id", attachment_id)
    document = await context.threads.run_unless_small(partial(encode, {"data": body.data}))
    storage = context.services.settings.storage
    await context.database.write(
        chat_store.put_attachment, owner, chat_id, attachment_id, document, storage
    )
    return json_reply({"id": attachment_id})


def _owner(context: RequestContext) -> str:
    """Return the id of the person who calls, and refuse any other caller."""
    context.person()
    return context.owner


def _private_reply(content: bytes) -> Response:
    return Response(content, headers={"cache-control": "no-store"}, media_type="application/json")


def _check_id(name: str, value: str) -> None:
    if not _ID.fullmatch(value):
        raise invalid_field(
            name,
            "should be up to 128 letters, digits and signs of -_.: with no dot or colon first; "
            f"it was {quote(value)}.",
        )


def _to_stored(fields: dict[str, Any]) -> chat_store.StoredChat:
    chat = {name: value for name, value in fields.items() if name != "id"}
    return chat_store.StoredChat(
        title=_title(chat),
        updated=_time(chat.get("updated")) or round(time.time() * 1000),
        deleted=_time(chat.get("deleted")),
        words=_folded("\n".join(_texts(chat))),
        document=encode(chat),
    )


def _title(chat: dict[str, Any]) -> str:
    """Return a chat's title, or else how it begins, or else the name of its first file."""
    match chat:
        case {"title": str(title)} if title:
            return title[:_MAX_LISTED_TITLE]
        case {"messages": [{"content": str(content)}, *_]} if content.strip():
            return " ".join(content.strip()[: 2 * _OPENING_LENGTH].split())[:_OPENING_LENGTH]
        case {"messages": [first, *_]}:
            texts = filter(None, _texts(first))
            return next(texts, "")[:_OPENING_LENGTH]
    return ""


def _time(value: Any) -> float | None:
    """Return a time in milliseconds, as a browser writes it, or None for any other value."""
    if type(value) in (int, float) and 0 < value < _MAX_TIME:
        return float(value)
    return None


def _texts(value: Any, field: str = "") -> Iterator[str]:
    """Yield the texts that a search looks at, at any depth."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _texts(member, name)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str) and field in _SEARCHED_FIELDS:
        yield value


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower().replace("\0", " ")
