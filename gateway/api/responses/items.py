"""Writes each section of an answer as an output item of the Responses API, and as its events."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from msgspec import Raw

from corral.gateway.api.fields.encoded_reasoning import encode_reasoning
from corral.gateway.api.responses.store import item_id
from corral.gateway.api.responses.tools import INPUT_KEY, ToolOrigin
from corral.gateway.output.sections import Section

Event = tuple[str, dict[str, Any]]
"""An event's type without `response.`, and its fields."""

_STATUSES = {"open": "in_progress", "whole": "completed", "cut": "incomplete"}

_OPENING = re.compile(rf'\s*\{{\s*"{INPUT_KEY}"\s*:\s*"')
# The two escapes of a surrogate pair count as one.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\[^u]|\\ud[89ab]..\\u....|\\u(?!d[89ab])....)*+', re.IGNORECASE
)


class Item(ABC):
    """An output item, which follows its section as that is opened, grows and is closed."""

    type: ClassVar[str]
    id_prefix: ClassVar[str]
    stream: ClassVar[str]
    """What the types of its `delta` and `done` events start with."""

    def __init__(self, response_id: str, section: Section) -> None:
        self._section = section
        self._id = item_id(self.id_prefix, response_id, section.index)
        self._place: dict[str, Any] = {"item_id": self._id, "output_index": section.index}

    def body(self) -> dict[str, Any]:
        """Return the item as it stands now."""
        status = _STATUSES[self._section.state]
        return {"type": self.type, "id": self._id, "status": status, **self._fields()}

    def opened(self) -> Iterator[Event]:
        yield "output_item.added", {"output_index": self._section.index, "item": self.body()}

    def grew(self, logprobs: Sequence[Raw]) -> Iterator[Event]:
        yield self._event("delta", delta=self._section.pieces[-1])

    def closed(self) -> Iterator[Event]:
        yield from self._content_done()
        yield "output_item.done", {"output_index": self._section.index, "item": self.body()}

    @abstractmethod
    def _fields(self) -> dict[str, Any]: ...

    @abstractmethod
    def _content_done(self) -> Iterator[Event]: ...

    def _event(self, stage: str, **fields: Any) -> Event:
        return f"{self.stream}.{stage}", self._place | fields


class _ItemWithPart(Item):
    """An item whose content is one part."""

    def __init__(self, response_id: str, section: Section) -> None:
        super().__init__(response_id, section)
        self._place["content_index"] = 0

    def opened(self) -> Iterator[Event]:
        yield from super().opened()
        yield "content_part.added", self._place | {"part": self._part()}

    def _part(self) -> dict[str, Any]:
        return {"type": self.stream, "text": self._section.text}

    def _fields(self) -> dict[str, Any]:
        return {"content": [self._part()] if self._section.pieces else []}

    def _content_done(self) -> Iterator[Event]:
        part = self._part()
        yield self._event("done", **{key: part[key] for key in ("text", "logprobs") if key in part})
        yield "content_part.done", self._place | {"part": part}


class ReasoningItem(_ItemWithPart):
    type, id_prefix, stream = "reasoning", "rs", "reasoning_text"

    def __init__(self, response_id: str, section: Section, *, is_encoded: bool) -> None:
        super().__init__(response_id, section)
        self._is_encoded = is_encoded

    def _fields(self) -> dict[str, Any]:
        fields = {"summary": [], **super()._fields()}
        if self._is_encoded and self._section.state != "open":
            fields["encrypted_content"] = encode_reasoning(self._section.text)
        return fields


class MessageItem(_ItemWithPart):
    type, id_prefix, stream = "message", "msg", "output_text"

    def __init__(self, response_id: str, section: Section) -> None:
        super().__init__(response_id, section)
        self._logprobs: list[Raw] = []
        """Encoded, because the last events repeat them all."""

    def grew(self, logprobs: Sequence[Raw]) -> Iterator[Event]:
        self._logprobs += logprobs
        yield self._event("delta", logprobs=logprobs, delta=self._section.pieces[-1])

    def _part(self) -> dict[str, Any]:
        return super()._part() | {"annotations": [], "logprobs": self._logprobs}

    def _fields(self) -> dict[str, Any]:
        return {"role": "assistant", **super()._fields()}


class _CallItem(Item):
    def __init__(self, response_id: str, section: Section, origin: ToolOrigin) -> None:
        super().__init__(response_id, section)
        assert section.call
        self._call = {"call_id": section.call.id, "name": origin.name}
        if origin.namespace:
            self._call["namespace"] = origin.namespace


class FunctionCallItem(_CallItem):
    type, id_prefix, stream = "function_call", "fc", "function_call_arguments"

    def _fields(self) -> dict[str, Any]:
        return {**self._call, "arguments": self._section.text}

    def _content_done(self) -> Iterator[Event]:
        yield self._event("done", name=self._call["name"], arguments=self._section.text)


class CustomCallItem(_CallItem):
    type, id_prefix, stream = "custom_tool_call", "ctc", "custom_tool_call_input"

    def __init__(self, response_id: str, section: Section, origin: ToolOrigin) -> None:
        super().__init__(response_id, section, origin)
        self._decoder = InputDecoder()
        self._input: list[str] = []

    def grew(self, logprobs: Sequence[Raw]) -> Iterator[Event]:
        return self._add(self._decoder.feed(self._section.pieces[-1]))

    def _fields(self) -> dict[str, Any]:
        return {**self._call, "input": "".join(self._input)}

    def _content_done(self) -> Iterator[Event]:
        yield from self._add(self._decoder.flush())
        yield self._event("done", input="".join(self._input))

    def _add(self, text: str) -> Iterator[Event]:
        if text:
            self._input.append(text)
            yield self._event("delta", delta=text)


class InputDecoder:
    """Decodes the string in `{"input": "..."}`, with the same result for any split."""

    def __init__(self) -> None:
        self._held = ""
        self._is_in_string = False

    def feed(self, arguments: str) -> str:
        """Return the text that more of the arguments add."""
        self._held += arguments
        if not self._is_in_string:
            if not (opening := _OPENING.match(self._held)):
                return ""
            self._held, self._is_in_string = self._held[opening.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"')
        return text

    def flush(self) -> str:
        """Return the arguments as they are, if they have another shape, so that nothing is lost."""
        held, self._held = self._held, ""
        return "" if self._is_in_string else held
