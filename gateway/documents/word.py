"""Reads a Word file as it would be printed, with its tracked changes accepted.

python-docx opens the file. Its paragraphs leave out insertions, text boxes and notes, so the XML is
walked here.
"""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from docx.opc.part import PartFactory
from docx.oxml import parse_xml
from docx.oxml.ns import qn
from docx.package import Package
from docx.parts.document import DocumentPart

from corral.gateway.documents.messages import Document, Unreadable
from corral.gateway.documents.word_formulas import FORMULA_PARTS, formula_text

# Deleted text, the second copy of a text box, and properties, among which are tab stops.
_UNSHOWN = {"del", "moveFrom", "Fallback", "pPr", "rPr", "rt"}
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_IMAGES = {"blip", "imagedata", "chart", "relIds"}
_NOTES = {"footnote": "Footnote", "endnote": "Endnote", "comment": "Comment"}
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
_PAGE_BREAK = "\f"
# These mark raised text until its paragraph is whole. XML cannot hold them.
_RAISED, _LOWERED = "\x0e", "\x0f"
_RAISED_NUMBER = re.compile(rf"(?<=\d){_RAISED}(?=[-+\u2212]?\d)")
_MOST_COLUMNS = 63  # Word's own limit.
_MOST_BASE_STYLES = 20  # In a damaged file they go round in a circle.
# Word stores a character of these fonts as its code in the font.
_SYMBOLS = {
    "Symbol": dict(
        zip(
            "abdgelmpqstwDSW\xa3\xb3\xb1\xb0\xb4\xb8\xb9\xbb\xa5\xae\xb7\xd2\xd3\xd4-+<=>",
            "αβδγελμπθστωΔΣΩ≤≥±°\N{MULTIPLICATION SIGN}÷≠≈∞→•®©™-+<=>",
            strict=True,
        )
    ),
    "Wingdings": dict(zip("o\xa8\xfb\xfc\xfd\xfe\xe0", "☐☐✗✓☒☑→", strict=True)),
}

# By itself python-docx opens neither templates nor files with macros.
for _content_type in (
    "application/vnd.ms-word.document.macroEnabled.main+xml",
    "application/vnd.ms-word.template.macroEnabledTemplate.main+xml",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.template.main+xml",
):
    PartFactory.part_type_for[_content_type] = DocumentPart


def read_word(data: bytes) -> Document:
    document: Any = Package.open(io.BytesIO(data)).main_document_part.document
    parts: dict[str, list[Any]] = defaultdict(list)
    for relation in document.part.rels.values():
        kind = relation.reltype.rpartition("/")[2].removesuffix("s")
        if not relation.is_external and kind in ("header", "footer", "numbering", *_NOTES):
            parts[kind].append(parse_xml(relation.target_part.blob))
    reader = _Reader(document.styles.element, parts["numbering"])
    body = _with_page_numbers(reader.text(document.element.body))
    margins = {}
    for kind in ("header", "footer"):
        texts = dict.fromkeys(reader.text(part).strip() for part in parts[kind])
        margins[kind] = [f"[{kind.capitalize()}: {text}]" for text in texts if text]
    notes = [note for kind in _NOTES for part in parts[kind] for note in reader.notes(kind, part)]
    if not reader.has_text:
        raise Unreadable("it has no text. If it holds scans, save it as a PDF")
    lines = [*margins["header"], body, *notes, *margins["footer"]]
    return Document(["\n".join(lines)], reader.has_images)


def _with_page_numbers(text: str) -> str:
    """Mark the pages if Word has recorded where they ended. Nothing else in the file tells."""
    pages = [page.strip("\n") for page in text.split(_PAGE_BREAK)]
    if len(pages) == 1:
        return pages[0]
    return "\n".join(f'<page number="{at}">\n{page}\n</page>' for at, page in enumerate(pages, 1))


def _name(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]


def _value(element: Any, path: str) -> str | None:
    """Return the `val` of a descendant, by a path such as `pPr/pStyle`."""
    steps = "/".join(qn(f"w:{step}") for step in path.split("/"))
    found = None if element is None else element.find(steps)
    return None if found is None else str(found.get(qn("w:val"), ""))


def _is_removed(paragraph: Any) -> bool:
    return any(_value(paragraph, f"pPr/rPr/{change}") is not None for change in ("del", "moveFrom"))


def _columns(element: Any, path: str) -> int:
    return min(int(_value(element, path) or 0), _MOST_COLUMNS)


def _check_box(element: Any) -> str:
    state = _value(element, "checked")
    if state is None:
        state = _value(element, "default")
    return "☐" if state in (None, "0", "false", "off") else "☒"


def _symbol(element: Any) -> str:
    code = chr(int(element.get(qn("w:char")), 16) % 256)
    return _SYMBOLS.get(element.get(qn("w:font")), {}).get(code, "\N{REPLACEMENT CHARACTER}")


class _Reader:
    """Turns elements into text. It counts the items of lists as it meets them."""

    def __init__(self, styles: Any, numbering: list[Any]) -> None:
        self.has_text = self.has_images = False
        self._styles = {each.get(qn("w:styleId")): each for each in styles.iter(qn("w:style"))}
        self._lists = _Lists(numbering)

    def text(self, parent: Any) -> str:
        return "".join(map(self._text_of, parent))

    def notes(self, kind: str, part: Any) -> Iterator[str]:
        for note in part:
            if text := self.text(note).strip():
                yield f"[{_NOTES[kind]} {note.get(qn('w:id'))}: {text}]"

    def _text_of(self, element: Any) -> str:
        name = _name(element)
        self.has_images |= name in _IMAGES
        match name:
            case "t":
                self.has_text |= bool((element.text or "").strip())
                return element.text or ""
            case "p":
                text = self.text(element).replace(_LOWERED + _RAISED, "")
                text = _RAISED_NUMBER.sub("^", text).replace(_RAISED, "").replace(_LOWERED, "")
                if _is_removed(element):
                    return text  # It runs on into the next, and has no number of its own.
                return f"{self._lead(element)}{text}\n"
            case "r" if _value(element, "rPr/vertAlign") == "superscript":
                return _RAISED + self.text(element) + _LOWERED
            case "sym":
                return _symbol(element)
            case "checkBox":
                return _check_box(element)
            case "altChunk":
                raise Unreadable("it has parts in another format. Save it again in Word")
            case "tr":
                return self._row(element)
            case "txbxContent":
                return f"\n{self.text(element)}"
            case "lastRenderedPageBreak":
                return _PAGE_BREAK
            case "footnoteReference" | "endnoteReference" | "commentReference":
                return f"[{_NOTES[name.removesuffix('Reference')]} {element.get(qn('w:id'))}]"
            case _ if name in FORMULA_PARTS:
                return formula_text(name, element, self.text)
            case _ if name in _IMAGES:
                return "[An image, which is not shown.]"
            case _ if name in _UNSHOWN:
                return ""
        return _CHARACTERS.get(name) or self.text(element)

    def _row(self, row: Any) -> str:
        if _value(row, "trPr/del") is not None:
            return ""
        cells = [""] * _columns(row, "trPr/gridBefore")
        for cell in row:
            if _name(cell) in ("tc", "sdt"):
                cells.append(self.text(cell))
                cells += [""] * (_columns(cell, "tcPr/gridSpan") - 1)
        # Word notes a page's end in every cell of a row.
        page_break = _PAGE_BREAK if any(_PAGE_BREAK in cell for cell in cells) else ""
        return page_break + " | ".join(" ".join(cell.split()) for cell in cells) + "\n"

    def _lead(self, paragraph: Any) -> str:
        """Return the mark of a heading, and the number or the bullet of an item."""
        style = self._styles.get(_value(paragraph, "pPr/pStyle"))
        heading = re.fullmatch(r"heading ([1-9])", (_value(style, "name") or "").lower())
        numbered = paragraph if _value(paragraph, "pPr/numPr/numId") else self._numbering(style)
        level = _value(numbered, "pPr/numPr/ilvl") or "0"
        label = self._lists.next_label(_value(numbered, "pPr/numPr/numId"), int(level))
        return f"{'#' * int(heading[1])} {label}" if heading else label

    def _numbering(self, style: Any) -> Any:
        """Return the style that gives a style its numbers, which may be one that it is based on."""
        for _ in range(_MOST_BASE_STYLES):
            if style is None or _value(style, "pPr/numPr/numId"):
                break
            style = self._styles.get(_value(style, "basedOn"))
        return style


class _Lists:
    """The numbers of a file's list items, which it does not store. Texts refer to them."""

    def __init__(self, numbering: list[Any]) -> None:
        self._definitions: dict[str | None, Any] = {}
        self._restarts: dict[tuple[str | None, int], str | None] = {}
        self._counts = defaultdict[Any, dict[int, int]](dict)
        for part in numbering:
            shared = {
                each.get(qn("w:abstractNumId")): each for each in part.iter(qn("w:abstractNum"))
            }
            for each in part.iter(qn("w:num")):
                list_id = each.get(qn("w:numId"))
                self._definitions[list_id] = shared.get(_value(each, "abstractNumId"))
                for override in each.iter(qn("w:lvlOverride")):
                    depth = int(override.get(qn("w:ilvl"), 0))
                    self._restarts[list_id, depth] = _value(override, "startOverride")

    def next_label(self, list_id: str | None, depth: int) -> str:
        definition = self._definitions.get(list_id)
        levels = [] if definition is None else definition.findall(qn("w:lvl"))
        if not 0 <= depth < len(levels):
            return ""
        if _value(levels[depth], "numFmt") == "bullet":
            return "  " * depth + "- "
        counts = self._counts[definition]
        if restart := self._restarts.pop((list_id, depth), None):
            counts[depth] = int(restart) - 1
        starts = [int(_value(level, "start") or 1) for level in levels]
        counts[depth] = counts.get(depth, starts[depth] - 1) + 1
        for deeper in range(depth + 1, len(levels)):
            counts.pop(deeper, None)

        def spell(place: re.Match[str]) -> str:
            at = min(int(place[1]) - 1, depth)
            form = _value(levels[at], "numFmt") or ""
            if _value(levels[depth], "isLgl") is not None and form != "decimalZero":
                form = "decimal"  # Under Article II comes Section 2.01.
            return _spelt(counts.get(at, starts[at]), form)

        label = re.sub(r"%([1-9])", spell, _value(levels[depth], "lvlText") or "")
        return f"{label} " if label else ""


def _spelt(number: int, form: str) -> str:
    if form.endswith("Letter") and 0 < number < 1000:
        text = chr(ord("a") + (number - 1) % 26) * ((number - 1) // 26 + 1)
    elif form.endswith("Roman") and 0 < number < 4000:
        text = ""
        for numeral, value in _ROMAN.items():
            times, number = divmod(number, value)
            text += numeral * times
    else:
        return f"{number:02}" if form == "decimalZero" else str(number)
    return text.upper() if form.startswith("upper") else text
