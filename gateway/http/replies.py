"""JSON replies. An iterator in one stands for a list, whose items are made as it is written."""

import itertools
from collections.abc import AsyncIterator, Iterator
from typing import Any

from msgspec import Raw, json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from corral.runtime.threads import Threads

PART_BYTES = 2**17
"""A big reply is sent in parts of about this size, and others get their turn between them."""


def _encode_iterator(items: Iterator[Any]) -> Raw:
    return Raw(b"".join(_list_pieces(items)))


_encoder = json.Encoder(enc_hook=_encode_iterator)
_LINE_SEPARATORS = {each.encode(): b"\\u%04x" % ord(each) for each in "\x85\u2028\u2029"}


def encode(value: Any) -> bytes:
    """Return JSON that is one line, also for readers that end a line at Unicode's separators."""
    encoded = _encoder.encode(value)
    if not encoded.isascii():
        for separator, escape in _LINE_SEPARATORS.items():
            encoded = encoded.replace(separator, escape)
    return encoded


def json_reply(content: Any, status: int = 200) -> Response:
    """Return `content` as JSON, without the second validation that FastAPI would give it."""
    return Response(encode(content), status, media_type="application/json")


def sized_reply(content: Any, threads: Threads) -> Response:
    """Return JSON of about the size that `threads` is for. A big one is built as it is sent."""
    return json_reply(content) if threads.is_small else _BigReply(content, threads)


async def whole_body(reply: Response) -> bytes:
    """Return all of a reply that `json_reply` or `sized_reply` made."""
    if isinstance(reply, _BigReply):
        return b"".join([part async for part in reply.parts()])
    return bytes(reply.body)


class _BigReply(Response):
    """JSON that threads encode a part at a time, no faster than the client reads."""

    def __init__(self, content: Any, threads: Threads) -> None:
        self._pieces = _pieces(content)
        self._threads = threads.for_size(PART_BYTES)
        self.status_code, self.background = 200, None
        self.raw_headers = [(b"content-type", b"application/json")]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for part in self.parts():
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})

    async def parts(self) -> AsyncIterator[bytes]:
        while part := await self._threads.run(self._next_part):
            yield part

    def _next_part(self) -> bytes:
        part = bytearray()
        while len(part) < PART_BYTES and (piece := next(self._pieces, None)):
            part += piece
        return bytes(part)


def _pieces(value: Any) -> Iterator[bytes]:
    """Yield a value's JSON in pieces, none of which is empty or holds the GIL for long."""
    if isinstance(value, Iterator):
        yield from _list_pieces(value)
    elif isinstance(value, dict) and value:
        for index, (name, member) in enumerate(value.items()):
            yield (b"," if index else b"{") + encode(name) + b":"
            yield from _pieces(member)
        yield b"}"
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from _pieces(item)
        yield b"]"
    else:
        yield encode(value)


def _list_pieces(items: Iterator[Any]) -> Iterator[bytes]:
    """Yield the items as a JSON list, in batches that grow until each fills a part."""
    opening, size = b"[", 4
    while batch := list(itertools.islice(items, size)):
        piece = opening + encode(batch)[1:-1]
        yield piece
        opening = b","
        if len(piece) < PART_BYTES // 2:
            size *= 2
    yield b"[]" if opening == b"[" else b"]"
