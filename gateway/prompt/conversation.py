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
class LoadedImage:
    """An image's file, and what stands for it in a prompt."""

    data: bytes = field(repr=False)
    digest: str
    placeholder: str
    """What the chat template writes."""
    expansion: str = field(repr=False)
    """What the model's processor puts in its place."""


Content = str | tuple[str | ImagePart, ...]
"""A tuple holds at least one image, no empty text, and no two texts in a row."""


def parts_of(content: Content) -> tuple[str | ImagePart, ...]:
    return (content,) if isinstance(content, str) else content


def join_contents(separator: str, contents: Iterable[Content | ImagePart]) -> Content:
    """Join contents. The separator goes only between texts: a template sets images apart itself."""
    parts: list[str | ImagePart] = []
    for content in contents:
        parts += content if isinstance(content, tuple) else [content]
    joined: list[str | ImagePart] = []
    for are_texts, group in itertools.groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        joined += [separator.join(map(str, run))] if are_texts else run
    if any(isinstance(part, ImagePart) for part in joined):
        return tuple(filter(None, joined))
    return "".join(map(str, joined))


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
        """The content without its images."""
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

    def image_parts(self) -> list[ImagePart]:
        mixed = (message for message in self.messages if not isinstance(message.content, str))
        return [part for message in mixed for part in message.image_parts()]

    def loaded_images(self) -> list[LoadedImage]:
        return [self.images[part.url] for part in self.image_parts()]
