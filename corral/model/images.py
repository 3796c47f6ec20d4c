"""Decodes an image file into the picture that a viewer would show."""

import contextlib
import io
from collections.abc import Iterator

import PIL.Image
from PIL import ImageCms, ImageOps, PngImagePlugin

from corral.errors import InvalidRequest, first_line

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

# Gateways check the size against their own limit, which has a flag.
PIL.Image.MAX_IMAGE_PIXELS = None
# Editors save megabytes of history in one chunk. The bound on all chunks together stays.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


def stated_size(data: bytes) -> tuple[int, int]:
    """Return the width and height that a file's header states, without decoding it."""
    with _opened(data) as image:
        return image.size


def decode_image(data: bytes) -> PIL.Image.Image:
    """Return a file's first frame in sRGB: upright, and on white where it is transparent."""
    with _opened(data) as image:
        if image.info.get("default_image"):  # It is only for viewers that cannot animate.
            image.seek(1)
        image.load()
        with contextlib.suppress(Exception):  # Viewers too show a picture whose EXIF is damaged.
            ImageOps.exif_transpose(image, in_place=True)
        profile = image.info.get("icc_profile")
        if image.mode == "I;16":  # Converting would clip it to white.
            image = image.point(lambda value: value / 257).convert("L")
        if not image.has_transparency_data:
            return _in_srgb(image, profile)
        image = image.convert("RGBA")
        page = PIL.Image.new("RGB", image.size, "white")
        page.paste(_in_srgb(image, profile), mask=image)
        return page


def _in_srgb(image: PIL.Image.Image, profile: bytes | None) -> PIL.Image.Image:
    """Return a picture's colours in sRGB. Like a viewer, pass over a profile that is damaged."""
    if profile:
        with contextlib.suppress(OSError, ImageCms.PyCMSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            # Converting from sRGB would only add rounding.
            if not ImageCms.getProfileDescription(source).startswith("sRGB"):
                mode = {"GRAY": "L", "CMYK": "CMYK"}.get(source.profile.xcolor_space, "RGB")
                target = ImageCms.createProfile("sRGB")
                return ImageCms.buildTransform(source, target, mode, "RGB").apply(
                    image.convert(mode)
                )
    return image.convert("RGB")


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[PIL.Image.Image]:
    try:
        with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            yield image
    except PIL.UnidentifiedImageError:
        raise InvalidRequest(
            "it is not a PNG, JPEG, WebP or GIF file, or its header is damaged"
            if data
            else "it is empty"
        ) from None
    except Exception as error:  # Each decoder fails in its own ways.
        raise InvalidRequest(f"its file is damaged ({first_line(error)})") from error
