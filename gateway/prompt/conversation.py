"""The types for a conversation, into which every dialect's request is converted."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "developer", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class ImagePart:
    """An image as a request gives it."""

    url: str = field(repr=False)
    param: str
    """Its place in the request."""


@dataclass(frozen=True, slots=True)
class DocumentPart:
    """A file as a request gives it: by a data URL or another, or by the id of a stored one."""

    param: str
    url: str = field(default="", repr=False)
    file_id: str = ""
    title: str = ""
    context: str = ""


@dataclass(frozen=True, slots=True)
class LoadedImage:
    """An image's file, and what stands for it in a prompt."""

    data: bytes = field(repr=False)
    digest: str
    placeholder: str
    """What the chat template writes."""
    expansion: str = field(repr=False)
    """What the model's processor puts in its place."""


ContentItem = str | ImagePart | DocumentPart
Content = str | tuple[ContentItem, ...]
"""A tuple holds at least one file, no empty text, and no two texts in a row.

Documents have become texts and images by the time that a prompt is built.
"""


def parts_of(content: Content) -> tuple[ContentItem, ...]:
    return (content,) if isinstance(content, str) else content


def join_contents(separator: str, contents: Iterable[Content | ContentItem]) -> Content:
    """Join contents. The separator goes only between texts: a template sets images apart itself."""
    parts: list[ContentItem] = []
    for content in contents:
        parts += content if isinstance(content, tuple) else [content]
    joined: list[ContentItem] = []
    for are_texts, group in itertools.groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        joined += [separator.join(map(str, run))] if are_texts else run
    if not all(isinstance(part, str) for part in joined):
        return tuple(filter(None, joined))
    return "".join(map(str, joined))


def as_document(contents: Iterable[ContentItem], **about: str) -> Content:
    """Return contents between the tags that set a document apart, each on a line of its own."""
    lines = [f"<{name}>{value}</{name}>" for name, value in about.items() if value]
    return join_contents("\n", ["<document>", *lines, *contents, "</document>"])


@dataclass(frozen=True, slots=True)
class ToolCall:
    """An assistant's call of a tool."""

    id: str
    name: str
    arguments: str
    """A JSON object, or the start of one if the call was cut off."""


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation."""

    role: Role
    content: Content
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    """The call that a tool message answers."""
    name: str | None = None
    reasoning: str | None = None

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")

    @property
    def text(self) -> str:
        """The content without its files."""
        return "".join(part for part in parts_of(self.content) if isinstance(part, str))

    def image_parts(self) -> list[ImagePart]:
        return [part for part in parts_of(self.content) if isinstance(part, ImagePart)]


@dataclass(frozen=True, slots=True)
class TextGrammar:
    """A client's grammar for the text that a tool takes."""

    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    param: str = ""
    """Where in the request it stands, if that is not its place among the conversation's tools."""
    alias: str | None = None
    """Another name by which the model may call it."""
    grammar: TextGrammar | None = None
    """What its only parameter, a string, must match."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, self.alias) if self.alias else (self.name,)

    def definition(self) -> dict[str, Any]:
        """Return the tool in OpenAI's shape, which templates expect."""
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.parameters,
        }
        return {
            "type": "function",
            "function": {k: v for k, v in function.items() if v is not None},
        }


@dataclass(frozen=True, slots=True)
class Thinking:
    """What a request says about thinking, in no dialect's spelling. None leaves it to the model."""

    param: str = ""
    """The field that turns it on or off, or sets the effort."""
    enabled: bool | None = None
    effort: str | None = None
    budget: int | None = None
    """The most tokens of reasoning."""

    @classmethod
    def from_effort(cls, param: str, effort: str | None, budget: int | None) -> "Thinking":
        """Return what OpenAI's APIs mean by an effort."""
        return cls(param, effort != "none" if effort else None, effort or None, budget)


@dataclass(frozen=True, slots=True)
class Conversation:
    """Everything that a chat prompt is built from."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    ending: Literal["new_turn", "continued", "closed"] = "new_turn"
    """Whether the prompt opens an assistant turn, stops inside the last message, or just ends."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    thinking: Thinking = Thinking()
    unlisted_tools: tuple[Tool, ...] = ()
    """Tools that only messages describe. One replaces a listed tool of the same name."""
    images: Mapping[str, LoadedImage] = field(default_factory=dict)
    """The messages' images by URL, once they are loaded."""

    @property
    def has_files(self) -> bool:
        return not all(isinstance(message.content, str) for message in self.messages)

    def document_parts(self) -> list[DocumentPart]:
        parts = []
        for message in self.messages:
            if not isinstance(message.content, str):
                parts += [part for part in message.content if isinstance(part, DocumentPart)]
        return parts

    def image_parts(self) -> list[ImagePart]:
        mixed = (message for message in self.messages if not isinstance(message.content, str))
        return [part for message in mixed for part in message.image_parts()]

    def loaded_images(self) -> list[LoadedImage]:
        return [self.images[part.url] for part in self.image_parts()]
