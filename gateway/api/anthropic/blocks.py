"""The content blocks of Anthropic's messages, and what each shows the model."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import model_validator

from corral.errors import quote
from corral.gateway.api.anthropic.tools import AnthropicTool, Toolbox
from corral.gateway.api.fields.content import (
    IMAGE_TYPES,
    ContentPart,
    ImageUrl,
    as_data_url,
    image_part,
    read_text,
)
from corral.gateway.api.fields.encoded_reasoning import decode_reasoning
from corral.gateway.http.bodies import Body, invalid_field
from corral.gateway.prompt.conversation import (
    Content,
    DocumentPart,
    ImagePart,
    as_document,
    join_contents,
)

_ANY_ROLE = ("user", "assistant", "system", "tool")
# For each type of block: its required fields, and the roles whose content may hold it.
_TYPES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "text": (("text",), _ANY_ROLE),
    "image": (("source",), ("user", "tool")),
    "document": (("source",), _ANY_ROLE),
    "search_result": (("source", "content"), _ANY_ROLE),
    "compaction": ((), _ANY_ROLE),
    "thinking": (("thinking",), ("assistant",)),
    "redacted_thinking": ((), ("assistant",)),
    "tool_use": (("id", "name"), ("assistant",)),
    "tool_result": (("tool_use_id",), ("user",)),
    "tool_reference": (("tool_name",), ("tool",)),
    "tool_addition": (("tool",), ("system",)),
    "tool_removal": (("tool",), ("system",)),
    # OpenAI's parts, which a tool's result may hold.
    **dict.fromkeys(("input_text", "output_text", "reasoning_text"), (("text",), ("tool",))),
    "refusal": (("refusal",), ("tool",)),
    **dict.fromkeys(IMAGE_TYPES, (("image_url",), ("tool",))),
}
_ONLY_FOR = {
    **dict.fromkeys(("title", "context"), ("document", "search_result")),
    "source": ("document", "search_result", "image"),
    "image_url": IMAGE_TYPES,
    "tool_name": ("tool_reference",),
    "tool": ("tool_addition", "tool_removal"),
    "refusal": ("refusal",),
}
_FILE_SOURCES = {"base64": "data", "url": "url", "file": "file_id"}
# What only Anthropic's servers write or read, beside the results of their tools.
_HOSTED = frozenset(
    {"server_tool_use", "mcp_tool_use", "mcp_tool_listing"}
    | {"container_upload", "browser_state", "fallback"}
)


class Source(Body):
    """Where an image or a document's content is."""

    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    file_id: str | None = None
    content: str | list[ContentPart] | None = None

    def image(self, block_param: str) -> ImagePart:
        param = f"{block_param}.source"
        field = "data" if self.type == "base64" else "url"
        if self.type not in ("base64", "url"):
            raise invalid_field(
                f"{param}.type", f'is {quote(self.type)}; an image\'s is "base64" or "url".'
            )
        if not (given := getattr(self, field)):
            raise invalid_field(f"{param}.{field}", "is required.")
        return ImagePart(given if field == "url" else as_data_url(given), block_param)

    def file(self, block_param: str, **about: str) -> DocumentPart:
        field = _FILE_SOURCES[self.type]
        if not (given := getattr(self, field)):
            raise invalid_field(f"{block_param}.source.{field}", "is required.")
        if field == "file_id":
            return DocumentPart(block_param, file_id=given, **about)
        return DocumentPart(block_param, given if field == "url" else as_data_url(given), **about)

    def text(self, param: str) -> str:
        if self.type not in ("text", "content"):
            raise invalid_field(
                f"{param}.type",
                f"is {quote(self.type)}; a document's is one of "
                f"{quote(['text', 'content', *_FILE_SOURCES])}.",
            )
        field = "data" if self.type == "text" else "content"
        if (content := getattr(self, field)) is None:
            raise invalid_field(f"{param}.{field}", "is required.")
        return read_text(content, f"{param}.{field}")


class ToolChange(Body):
    """The tool that a system message adds or removes."""

    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: AnthropicTool | None = None

    def apply(self, toolbox: Toolbox, param: str, *, adds: bool) -> str:
        if adds and self.definition:
            return toolbox.define(self.definition, f"{param}.definition")
        if self.name is None:
            raise invalid_field(f"{param}.name", "is required.")
        return toolbox.load(self.name) if adds else toolbox.remove(self.name)


class Block(Body):
    """A content block of a message or of a tool's result. `type` says which fields apply."""

    type: str
    text: str = ""
    refusal: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: "str | list[Block]" = ""
    is_error: bool = False
    status: str | None = None
    source: Source | str = ""
    title: str = ""
    context: str = ""
    tool_name: str = ""
    tool: ToolChange | None = None
    image_url: str | ImageUrl | None = None

    @model_validator(mode="before")
    @classmethod
    def _keep_only_the_type(cls, data: Any) -> Any:
        """Drop the fields of a block that is left out or refused, whatever shapes they have."""
        kind = data.get("type") if isinstance(data, dict) else None
        return {"type": kind} if isinstance(kind, str) and kind not in _TYPES else data

    @property
    def is_left_out(self) -> bool:
        is_hosted = self.type in _HOSTED or self.type.endswith("_tool_result")
        return is_hosted or (self.type == "compaction" and not self.content)

    @property
    def is_reminder(self) -> bool:
        """Whether it is a note that Claude Code adds, and not its user's words."""
        text = self.text.strip() if self.type == "text" else ""
        return text.startswith("<system-reminder>") and text.endswith("</system-reminder>")

    @property
    def reasoning(self) -> str:
        return self.thinking or decode_reasoning(self.signature) or ""

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        yield from [prefix + self.type] if self.is_left_out else super().unknown_fields(prefix)
        if self.status not in (None, "completed", "failed"):
            yield f"{prefix}status"
        for field, types in _ONLY_FOR.items():
            if field in self.model_fields_set and self.type not in types:
                yield prefix + field

    def check(self, role: str, param: str) -> None:
        """Refuse a block that lacks a required field, or that a message of `role` cannot hold."""
        if self.type not in _TYPES:
            raise invalid_field(
                f"{param}.type",
                f"is {quote(self.type)}; only text, images, documents, thinking "
                "and tool use are supported.",
            )
        required, roles = _TYPES[self.type]
        for field in required:
            if field not in self.model_fields_set:
                raise invalid_field(f"{param}.{field}", "is required.")
        if isinstance(self.source, Source) and self.source.type in _FILE_SOURCES:
            roles = ("user", "tool")  # A page of it may become an image.
        if role not in roles:
            holder = "tool result" if role == "tool" else f"{role} message"
            raise invalid_field(param, f"is a {self.type} block, which no {holder} takes.")

    def to_content(self, toolbox: Toolbox, param: str) -> Content | None:
        """Return what a checked block shows, or None for thinking and for a call."""
        match self.type:
            case "thinking" | "redacted_thinking" | "tool_use":
                return None
            case "tool_result":
                # Chat templates have no place for the flag, and the model must not miss it.
                flag = "Error: " if self.is_error or self.status == "failed" else ""
                return join_contents("", [flag, self._content(toolbox, param)])
            case "image":
                if not isinstance(self.source, Source):
                    raise invalid_field(f"{param}.source", "is an object.")
                return (self.source.image(param),)
            case "image_url" | "input_image":
                return (image_part(self.image_url, param),)
            case "document" | "search_result":
                return self._document(toolbox, param)
            case "compaction":
                return self._text(toolbox, param)
            case "tool_reference":
                return toolbox.load(self.tool_name)
            case "tool_addition" | "tool_removal":
                assert self.tool
                return self.tool.apply(toolbox, f"{param}.tool", adds=self.type == "tool_addition")
            case _:
                return self.refusal if self.type == "refusal" else self.text

    def _content(self, toolbox: Toolbox, param: str) -> Content:
        if isinstance(self.content, str):
            return self.content
        blocks = checked(self.content, "tool", f"{param}.content")
        contents = (block.to_content(toolbox, place) or "" for place, block in blocks.items())
        return join_contents("\n", contents)

    def _text(self, toolbox: Toolbox, param: str) -> str:
        content = self._content(toolbox, param)
        if isinstance(content, str):
            return content
        file = next(part for part in content if not isinstance(part, str))
        kind = "an image" if isinstance(file, ImagePart) else "a file"
        raise invalid_field(file.param, f"is {kind}, which no {self.type} takes.")

    def _document(self, toolbox: Toolbox, param: str) -> Content:
        about = {"title": self.title, "context": self.context}
        if self.type == "document" and isinstance(self.source, Source):
            if self.source.type in _FILE_SOURCES:
                return (self.source.file(param, **about),)
            text = self.source.text(f"{param}.source")
        elif self.type == "search_result" and isinstance(self.source, str):
            about["source"], text = self.source, self._text(toolbox, param)
        else:
            raise invalid_field(
                f"{param}.source", "is an object in a document, and a string in a search result."
            )
        return as_document([text], **about)


def checked(blocks: list[Block], role: str, param: str) -> dict[str, Block]:
    """Return the blocks that the model is shown, by their place in the request."""
    shown = {f"{param}[{at}]": block for at, block in enumerate(blocks) if not block.is_left_out}
    for place, block in shown.items():
        block.check(role, place)
    return shown
