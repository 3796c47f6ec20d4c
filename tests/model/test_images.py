"""Image files as people have them."""

import numpy as np
import pytest
from PIL import Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from corral.errors import InvalidRequest
from corral.model.images import decode_image, stated_size
from harness.pictures import file_of, picture

CLEAN = picture()
GREY = CLEAN.convert("L")


def difference(data, expected=CLEAN):
    decoded = decode_image(data)
    assert (decoded.mode, decoded.size) == ("RGB", expected.size)
    return np.abs(np.asarray(decoded, float) - np.asarray(expected.convert("RGB"), float)).mean()


def see_through(image):
    """With nothing where it was white, and black hidden under that."""
    pixels = np.array(image.convert("RGBA"))
    pixels[(pixels == 255).all(axis=2)] = 0
    return Image.fromarray(pixels)


@pytest.mark.parametrize(
    ("image", "format", "options"),
    [
        (CLEAN, "PNG", {}),
        (CLEAN, "GIF", {}),
        (CLEAN, "WEBP", {"lossless": True}),
        (CLEAN.quantize(), "PNG", {}),
        (see_through(CLEAN), "PNG", {}),
        (see_through(CLEAN), "WEBP", {"lossless": True}),
        (see_through(CLEAN), "GIF", {}),
        (see_through(CLEAN).quantize(), "PNG", {}),
        (see_through(CLEAN).convert("RGB"), "PNG", {"transparency": (0, 0, 0)}),
        *(
            (CLEAN, format, {"save_all": True, "append_images": [picture("blue")], "lossless": 1})
            for format in ("GIF", "PNG", "WEBP")
        ),
    ],
)
def test_a_lossless_file_gives_the_clean_picture(image, format, options):
    assert difference(file_of(image, format, **options)) == 0


@pytest.mark.parametrize(
    ("image", "format", "options"),
    [
        (CLEAN, "JPEG", {"progressive": True}),
        (CLEAN.convert("CMYK"), "JPEG", {}),
        (CLEAN, "MPO", {"save_all": True, "append_images": [picture("blue")]}),
    ],
)
def test_a_photo_gives_nearly_that(image, format, options):
    assert difference(file_of(image, format, quality=95, subsampling=0, **options)) < 1


@pytest.mark.parametrize(
    "image",
    [GREY, see_through(GREY).convert("LA"), Image.fromarray(np.asarray(GREY, np.uint16) * 257)],
)
def test_greyscale_keeps_its_shades(image):
    assert difference(file_of(image), GREY) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_a_turned_photo_comes_upright(format, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    turned = CLEAN.transpose(Image.Transpose[stored])
    assert difference(file_of(turned, format, exif=exif, quality=95)) < 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damaged_metadata_does_not_cost_the_picture(format):
    assert difference(file_of(CLEAN, format, exif=b"Exif\0\0nonsense", quality=95)) < 3


def test_a_long_history_does_not_cost_the_picture():
    (history := PngInfo()).add_itxt("XML:com.adobe.xmp", "<edit/>" * 2**19, zip=True)
    assert difference(file_of(CLEAN, pnginfo=history)) == 0


def test_an_animation_is_seen_and_not_its_stand_in():
    frames = {"save_all": True, "append_images": [CLEAN, picture("green")], "default_image": True}
    assert difference(file_of(picture("blue"), **frames)) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_refused(format):
    data = file_of(picture(size=(400, 300)), format)
    with pytest.raises(InvalidRequest, match="damaged"):
        decode_image(data[: len(data) * 3 // 4])


@pytest.mark.parametrize("data", [b"<svg/>", file_of(CLEAN, "TIFF"), file_of(CLEAN, "EPS")])
def test_other_formats_are_not_opened(data):
    with pytest.raises(InvalidRequest, match="not a PNG, JPEG, WebP or GIF"):
        stated_size(data)


@pytest.mark.parametrize("image", [CLEAN, see_through(CLEAN)], ids=["opaque", "see-through"])
def test_colours_are_those_that_the_files_profile_gives(image):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # In this profile, the first channel is blue and the last is red.
    swapped = srgb.replace(b"rXYZ", b"xXYZ").replace(b"bXYZ", b"rXYZ").replace(b"xXYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))
    red, green, blue = CLEAN.split()
    shown = Image.merge("RGB", (blue, green, red))
    assert difference(file_of(image, "PNG", icc_profile=swapped), shown) < 1
    assert difference(file_of(image, "PNG", icc_profile=swapped)) > 10
    for harmless in (srgb, b"damaged"):
        assert difference(file_of(image, "PNG", icc_profile=harmless)) == 0
