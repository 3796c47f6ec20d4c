"""Drawn pictures, and the parts of messages that hold them."""

import base64
import io

from PIL import Image, ImageDraw


def picture(colour="red", size=(84, 56)):
    """A coloured disc on white, off the centre, so that a turn or a flip changes it."""
    image, (width, height) = Image.new("RGB", size, "white"), size
    radius = min(size) / 3
    ImageDraw.Draw(image).circle((width / 2 - radius / 2, height / 2 - radius / 4), radius, colour)
    return image


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    """Of a picture, or of a file's bytes."""
    data = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def content(*parts):
    """OpenAI's chat parts for texts, and for pictures or their files."""
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
