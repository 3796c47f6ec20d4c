"""OpenAI's parts of a message's content: texts, images and files."""

from collections.abc import Iterator

from pydantic import Field

from corral.errors import quote
from corral.gateway.http.bodies import Body, invalid_field
from corral.gateway.prompt.conversation import (
    Content,
    ContentItem,
    DocumentPart,
    ImagePart,
    join_contents,
)

IMAGE_TYPES = ("image_url", "input_image")
FILE_TYPES = ("file", "input_file")
_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "refusal")
_OF_FILES = ("file", "file_data", "file_id", "file_url", "filename")


class _WithDetail(Body):
    """Names `detail` as ignored if it asks for less than the size that the model takes."""

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        is_met = (self.model_extra or {}).get("detail") in ("auto", "high")
        names = super().unknown_fields(prefix)
        yield from (name for name in names if not (is_met and name == f"{prefix}detail"))


class ImageUrl(_WithDetail):
    url: str = ""


class FileFields(Body):
    """A document. Responses has these fields in the part itself, and chat in its `file`."""

    file_data: str | None = Field(None, description="The file as a data URL, or in base64.")
    file_id: str | None = None
    file_url: str | None = None
    filename: str | None = None

    def to_document(self, param: str) -> DocumentPart:
        if sum(map(bool, (self.file_data, self.file_id, self.file_url))) != 1:
            raise invalid_field(param, "needs exactly one of file_data, file_id and file_url.")
        url = as_data_url(self.file_data) if self.file_data else self.file_url
        return DocumentPart(param, url or "", self.file_id or "", self.filename or "")


class ContentPart(_WithDetail, FileFields):
    type: str = Field(description="A text, a `refusal`, an image or a file.")
    file: FileFields | None = None
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = Field(None, description="A data URL, or an http one.")

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        yield from super().unknown_fields(prefix)
        if self.image_url and self.type not in IMAGE_TYPES:
            yield f"{prefix}image_url"
        if self.type not in FILE_TYPES:
            yield from (prefix + name for name in _OF_FILES if getattr(self, name))

    def to_text(self, param: str) -> str:
        if self.type not in _TEXT_TYPES:
            rule = "only text, images and files are supported"
            if self.type in (*IMAGE_TYPES, "image", *FILE_TYPES):
                rule = "an image or a file goes directly in a user's message or a tool's result"
            raise invalid_field(f"{param}.type", f"is {quote(self.type)}; {rule}.")
        if (text := self.refusal if self.type == "refusal" else self.text) is None:
            raise invalid_field(param, "has no text.")
        return text

    def to_part(self, param: str) -> ContentItem:
        if self.type == "image":
            raise invalid_field(
                f"{param}.type", 'is "image"; here an image is an "image_url" or an "input_image".'
            )
        if self.type in IMAGE_TYPES:
            return image_part(self.image_url, param)
        if self.type in FILE_TYPES:
            return (self.file or self).to_document(param)
        return self.to_text(param)


def as_data_url(data: str) -> str:
    """Return a file in base64 as a data URL, unless it is one already."""
    return data if data.startswith("data:") else f"data:;base64,{data}"


def image_part(given: str | ImageUrl | None, param: str) -> ImagePart:
    """Return the image of a part's `image_url`."""
    if not (url := given.url if isinstance(given, ImageUrl) else given):
        raise invalid_field(f"{param}.image_url", "needs the image's URL, such as a data URL.")
    return ImagePart(url, param)


def read_text(content: str | list[ContentPart], param: str) -> str:
    """Return the content as one text, and refuse parts that are not text."""
    if isinstance(content, str):
        return content
    return "\n".join(part.to_text(f"{param}[{index}]") for index, part in enumerate(content))


def read_content(content: str | list[ContentPart], role: str, param: str) -> Content:
    """Return the content of a message. A user's and a tool's may have images and files."""
    if isinstance(content, str) or role not in ("user", "tool"):
        return read_text(content, param)
    return join_contents("\n", (part.to_part(f"{param}[{at}]") for at, part in enumerate(content)))
