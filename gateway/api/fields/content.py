"""OpenAI's parts of a message's content: texts and images."""

from collections.abc import Iterator

from pydantic import Field

from corral.errors import quote
from corral.gateway.http.bodies import Body, invalid_field
from corral.gateway.prompt.conversation import Content, ImagePart, join_contents

IMAGE_TYPES = ("image_url", "input_image")
_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "refusal")


class _WithDetail(Body):
    """Names `detail` as ignored if it asks for less than the size that the model takes."""

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        is_met = (self.model_extra or {}).get("detail") in ("auto", "high")
        names = super().unknown_fields(prefix)
        yield from (name for name in names if not (is_met and name == f"{prefix}detail"))


class ImageUrl(_WithDetail):
    url: str = ""


class ContentPart(_WithDetail):
    type: str = Field(description="A text, a `refusal`, an `image_url` or an `input_image`.")
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = Field(None, description="A data URL, or an http one.")

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        yield from super().unknown_fields(prefix)
        if self.image_url and self.type not in IMAGE_TYPES:
            yield f"{prefix}image_url"

    def to_text(self, param: str) -> str:
        if self.type not in _TEXT_TYPES:
            rule = "only text and images are supported"
            if self.type in (*IMAGE_TYPES, "image"):
                rule = "an image goes directly in a user's message or a tool's result"
            raise invalid_field(f"{param}.type", f"is {quote(self.type)}; {rule}.")
        if (text := self.refusal if self.type == "refusal" else self.text) is None:
            raise invalid_field(param, "has no text.")
        return text

    def to_part(self, param: str) -> str | ImagePart:
        if self.type == "image":
            raise invalid_field(
                f"{param}.type", 'is "image"; here an image is an "image_url" or an "input_image".'
            )
        if self.type in IMAGE_TYPES:
            return image_part(self.image_url, param)
        return self.to_text(param)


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
    """Return the content of a message. A user's and a tool's may have images."""
    if isinstance(content, str) or role not in ("user", "tool"):
        return read_text(content, param)
    return join_contents("\n", (part.to_part(f"{param}[{at}]") for at, part in enumerate(content)))
