"""Reads a stream of server-sent events in OpenAI's style."""

import json
from collections.abc import Callable
from typing import Any


class EventReader:
    """Turns a stream's bytes into the JSON of its events.

    It splits bytes, not text, because `splitlines` also breaks at U+2028 and the like.
    """

    def __init__(self, decode: Callable[[bytearray], Any] = json.loads) -> None:
        self._decode = decode
        self._pending = bytearray()
        self.done = False

    def feed(self, received: bytes) -> list[Any]:
        """Take more bytes, and return the events that they complete."""
        self._pending += received
        if b"\n" not in received:
            return []
        *lines, self._pending = self._pending.split(b"\n")
        payloads = [line[5:].strip() for line in lines if line.startswith(b"data:")]
        self.done |= b"[DONE]" in payloads
        return [self._decode(payload) for payload in payloads if payload and payload != b"[DONE]"]
