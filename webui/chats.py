"""The routes by which a signed-in person's page keeps their chats at the gateway."""

from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Response
from msgspec import json
from pydantic import BaseModel, Field

from corral.webui.routing import new_router
from corral.webui.visitor import Asker

# An id becomes a part of a path, so it can be neither `..` nor hold a slash.
Id = Annotated[str, Field(pattern=r"^[\w-][\w.:-]*$")]

router = new_router()


class Search(BaseModel):
    search: str = ""


class ChatId(BaseModel):
    id: Id

    @property
    def path(self) -> str:
        return f"/chats/{self.id}"


class Chat(ChatId):
    chat: dict[str, Any]


class AttachmentId(ChatId):
    attachment: Id

    @property
    def path(self) -> str:
        return f"/chats/{self.id}/attachments/{self.attachment}"


class Attachment(AttachmentId):
    data: str


@router.post("/list-chats")
async def list_chats(asked: Search, visitor: Asker) -> Response:
    return _reply(await visitor.get(f"/chats?{urlencode({'search': asked.search})}"))


@router.post("/get-chat")
async def get_chat(asked: ChatId, visitor: Asker) -> Response:
    return _reply(await visitor.call("GET", asked.path))


@router.post("/put-chat")
async def put_chat(given: Chat, visitor: Asker) -> Response:
    return _reply(await visitor.call("PUT", given.path, given.chat))


@router.post("/delete-chat")
async def delete_chat(asked: ChatId, visitor: Asker) -> Response:
    return _reply(await visitor.call("DELETE", asked.path))


@router.post("/list-attachments")
async def list_attachments(asked: ChatId, visitor: Asker) -> Response:
    return _reply(await visitor.get(f"{asked.path}/attachments"))


@router.post("/get-attachment")
async def get_attachment(asked: AttachmentId, visitor: Asker) -> Response:
    return _reply(await visitor.call("GET", asked.path))


@router.post("/put-attachment")
async def put_attachment(given: Attachment, visitor: Asker) -> Response:
    return _reply(await visitor.call("PUT", given.path, {"data": given.data}))


def _reply(value: Any) -> Response:
    """Return JSON without FastAPI's own walk through it, which is slow on a long chat."""
    return Response(json.encode(value), media_type="application/json")
