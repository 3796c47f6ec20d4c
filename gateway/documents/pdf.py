"""Reads a PDF's pages as text, and those that have none as pictures."""

import ctypes
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from corral.gateway.documents.drawings import has_outlines, share_of_images
from corral.gateway.documents.messages import Document, Picture, ReadRequest, Unreadable, check_size
from corral.gateway.documents.text_layer import TextLayer

_PICTURE_PIXELS = 1600
_MOST_CHARACTERS_IN_A_CAPTION = 100
_LIGATURES = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]+")


def read_pdf(request: ReadRequest) -> Document:
    pdf = _open(request)
    parts: list[str | Picture] = []
    size = pictures = 0
    has_unread_images = False
    for number, (page, drawing) in enumerate(zip(pdf, _without_direction(pdf), strict=True), 1):
        layer = TextLayer(drawing)
        drawn = layer.text()
        text = _cleaned("\n".join([drawn, *_annotations(pdf, page)]))
        covered = share_of_images(page)
        is_scan = layer.has_only_stamps() and (covered > 0.5 or has_outlines(page))
        is_figure = covered > 0.5 and len(text) < _MOST_CHARACTERS_IN_A_CAPTION
        can_see = request.max_pictures is not None
        needs_picture = not drawn.strip() or is_scan or (is_figure and can_see)
        content: list[str | Picture] = [text] if text else []
        if needs_picture and (picture := _picture_of(page)):
            pictures += 1
            _check_pictures(pictures, number, request)
            content.append(picture)
        elif covered:
            content.append("[This page also has images, which are not shown.]")
            has_unread_images = True
        parts += [f'<page number="{number}">', *content, "</page>"]
        size += Document(content).size
        check_size(size, request)
        page.close()
        drawing.close()
    for index in range(pdf.count_attachments()):
        parts.append(f"[The attached file {pdf.get_attachment(index).get_name()} is not shown.]")
    return Document(parts, has_unread_images)


def _open(request: ReadRequest) -> Any:
    try:
        pdf = pdfium.PdfDocument(request.data)
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Unreadable("it is locked with a password. Save a copy without one") from None
        raise Unreadable("it is a damaged PDF") from None
    if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:  # Its pages only ask for another viewer.
        raise Unreadable("it is an XFA form. Open it in Adobe's reader, and print it to a PDF")
    pdf.init_forms()
    # PDFium mends a file that was cut short, and its last pages would be missing or blank.
    if b"%%EOF" not in request.data.rstrip(b"\0")[-(2**16) :]:
        raise Unreadable("it is a damaged PDF, whose end is missing")
    if len(pdf) > request.max_pages:
        raise Unreadable(
            f"it has {len(pdf)} pages, and the limit is {request.max_pages} (--max-document-pages)"
        )
    return pdf


def _without_direction(pdf: Any) -> Any:
    """Return the pages without a right-to-left setting, under which PDFium reverses every line."""
    direction = ctypes.create_string_buffer(8)
    raw.FPDF_VIEWERREF_GetName(pdf.raw, b"Direction", direction, len(direction))
    if direction.value != b"R2L":
        return pdf
    copy = pdfium.PdfDocument.new()
    copy.import_pages(pdf)
    return copy


def _check_pictures(count: int, page_number: int, request: ReadRequest) -> None:
    if request.max_pictures is None:
        raise Unreadable(
            f"page {page_number} has no text, as in a scan, and this model cannot see. Ask one "
            "that can, or add text to the file with OCR"
        )
    if count > request.max_pictures:
        raise Unreadable(
            f"more than {request.max_pictures} of its pages have no text, the limit (--max-images)"
        )


def _cleaned(text: str) -> str:
    text = text.replace("\r\n", "\n")
    text = _LIGATURES.sub(lambda glyphs: unicodedata.normalize("NFKC", glyphs[0]), text)
    # PDFium gives a character beyond the basic plane as two halves.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").strip()


def _annotations(pdf: Any, page: Any) -> Iterator[str]:
    """Yield the filled fields and the comments, which are no part of a page's own text."""
    for index in range(raw.FPDFPage_GetAnnotCount(page.raw)):
        note = raw.FPDFPage_GetAnnot(page.raw, index)
        kind = raw.FPDFAnnot_GetSubtype(note)
        if kind == raw.FPDF_ANNOT_WIDGET and pdf.formenv:
            form = pdf.formenv.raw
            label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, note)
            label = label or _string(raw.FPDFAnnot_GetFormFieldName, form, note)
            if value := _string(raw.FPDFAnnot_GetFormFieldValue, form, note):
                yield f"[Field {label}: {value}]"
        elif kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
            comment = _string(raw.FPDFAnnot_GetStringValue, note, b"Contents")
            if comment:
                yield f"[Comment: {comment}]"
        raw.FPDFPage_CloseAnnot(note)


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    """Call one of PDFium's functions that say how long a text is, and then write it."""
    buffer = ctypes.create_string_buffer(getter(*arguments, None, 0) or 2)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), len(buffer))
    return buffer.raw[:-2].decode("utf-16-le", "replace")


def _picture_of(page: Any) -> Picture | None:
    """Return a page as it looks, or None if it is blank."""
    image = page.render(scale=_PICTURE_PIXELS / max(page.get_size())).to_pil().convert("RGB")
    if all(darkest == lightest for darkest, lightest in image.getextrema()):
        return None
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    return Picture(file.getvalue())
