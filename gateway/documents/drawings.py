"""Finds what a PDF's page shows besides its text."""

from collections.abc import Iterator
from typing import Any

import pypdfium2.raw as raw

Bounds = tuple[float, float, float, float]
"""Left, bottom, right and top."""

# Rules and frames have fewer, and a few words that are drawn as outlines have more.
_MOST_STROKES_IN_A_FRAME = 500


def bounds_of(page: Any, kind: int) -> Iterator[Bounds]:
    for each in page.get_objects([kind]):
        bounds, form = each.get_bounds(), each.container
        while form:  # What a form holds is measured in the form's own units.
            bounds, form = form.get_matrix().on_rect(*bounds), form.container
        yield bounds


def share_of_images(page: Any) -> float:
    area = 0.0
    for left, bottom, right, top in bounds_of(page, raw.FPDF_PAGEOBJ_IMAGE):
        area += (right - left) * (top - bottom)
    width, height = page.get_size()
    return float(area / (width * height))


def has_outlines(page: Any) -> bool:
    paths = page.get_objects([raw.FPDF_PAGEOBJ_PATH])
    strokes = sum(raw.FPDFPath_CountSegments(path.raw) for path in paths)
    return bool(strokes > _MOST_STROKES_IN_A_FRAME)
