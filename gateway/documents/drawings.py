"""Finds what a PDF's page shows besides its text."""

from collections.abc import Iterator
from typing import Any

import pypdfium2.raw as raw

Bounds = tuple[float, float, float, float]
"""Left, bottom, right and top."""

_STROKES_IN_A_BOX = 5
# A few words that are drawn as outlines have more.
_MOST_STROKES_IN_ORNAMENTS = 500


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
    """Return whether a page has more drawn on it than rules, boxes and ornaments."""
    paths = page.get_objects([raw.FPDF_PAGEOBJ_PATH])
    counts: list[int] = [raw.FPDFPath_CountSegments(path.raw) for path in paths]
    return sum(count for count in counts if count > _STROKES_IN_A_BOX) > _MOST_STROKES_IN_ORNAMENTS
