"""Reads from a workbook's XML what calamine does not report.

That is the formulas without a saved value, and the merged cells of OpenDocument.
"""

import io
import posixpath
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple
from xml.etree import ElementTree
from zipfile import ZipFile

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_CELL_NAME = re.compile(r"([A-Z]{1,3})(\d+)")


class Cell(NamedTuple):
    """A place in a sheet, counted from 0."""

    row: int
    column: int

    @classmethod
    def named(cls, name: str) -> "Cell":
        match = _CELL_NAME.fullmatch(name.upper())
        if not match:
            raise ValueError("a cell's name is damaged")
        number = 0
        for letter in match[1]:
            number = 26 * number + ord(letter) - ord("A") + 1
        return cls(int(match[2]) - 1, number - 1)

    @property
    def name(self) -> str:
        """Its name in a spreadsheet, such as `B7`."""
        letters = ""
        number = self.column + 1
        while number:
            number, index = divmod(number - 1, 26)
            letters = chr(ord("A") + index) + letters
        return f"{letters}{self.row + 1}"


class Span(NamedTuple):
    """In each of these columns, one cell spans these rows."""

    rows: range
    columns: range


@dataclass
class Markup:
    """What one sheet's XML adds to its values."""

    unsaved_formulas: list[Cell] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)


def read_markup(content: bytes, sheets: Collection[str]) -> dict[str, Markup]:
    """Return the markup of these sheets by name. The binary formats, .xls and .xlsb, have none."""
    if not content.startswith(b"PK"):
        return {}
    with ZipFile(io.BytesIO(content)) as archive:
        if "content.xml" in archive.namelist():
            with archive.open("content.xml") as file:
                return _read_ods(file)
        return _read_xlsx(_Package(archive), sheets)


class _Package:
    """The parts of an Excel file, whose names may be written in any case."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._names = {name.replace("\\", "/").lower(): name for name in archive.namelist()}

    def open(self, part: str) -> IO[bytes]:
        return self._archive.open(self._names[part.lower()])

    def parse(self, part: str) -> ElementTree.Element:
        with self.open(part) as file:
            return ElementTree.parse(file).getroot()

    def targets(self, part: str, key: str) -> dict[str, str]:
        """Return the parts that a part links to, by the links' `Id` or `Type`."""
        folder, name = posixpath.split(part)
        targets = {}
        for link in self.parse(posixpath.join(folder, "_rels", f"{name}.rels")):
            target = posixpath.join(folder, link.attrib["Target"])
            targets[posixpath.basename(link.attrib[key])] = posixpath.normpath(target).lstrip("/")
        return targets


def _read_xlsx(package: _Package, sheets: Collection[str]) -> dict[str, Markup]:
    main_part = package.targets("", "Type")["officeDocument"]
    if main_part.endswith(".bin"):
        return {}
    book = package.parse(main_part)
    parts = package.targets(main_part, "Id")
    # XlsxWriter saves 0 for every formula, and asks to have them computed on opening.
    calculation = book.find("{*}calcPr")
    is_uncomputed = calculation is not None and calculation.get("fullCalcOnLoad") in ("1", "true")
    markups = {}
    for sheet in book.iterfind("{*}sheets/{*}sheet"):
        attributes = {_local_name(key): value for key, value in sheet.items()}
        if attributes["name"] in sheets:
            with package.open(parts[attributes["id"]]) as file:
                markups[attributes["name"]] = Markup(list(_unsaved_formulas(file, is_uncomputed)))
    return markups


def _unsaved_formulas(file: IO[bytes], is_uncomputed: bool) -> Iterator[Cell]:
    number = 0
    for _, row in ElementTree.iterparse(file):
        if not (row.tag.endswith("}row") or row.tag == "row"):
            continue
        number = int(row.get("r", number + 1))
        namespace = row.tag.removesuffix("row")
        # A cell without a name follows the one before it.
        last_name, distance = f"A{number}", -1
        for cell in row:
            distance += 1
            if name := cell.get("r"):
                last_name, distance = name, 0
            if _is_unsaved(cell, namespace, is_uncomputed):
                named = Cell.named(last_name)
                yield Cell(named.row, named.column + distance)
        row.clear()


def _is_unsaved(cell: ElementTree.Element, namespace: str, is_uncomputed: bool) -> bool:
    if cell.find(f"{namespace}f") is None or cell.find(f"{namespace}is") is not None:
        return False
    value = cell.findtext(f"{namespace}v")
    if cell.get("t", "n") != "n":
        return value is None  # An empty text is a value.
    return not value or (value == "0" and is_uncomputed)


def _read_ods(file: IO[bytes]) -> dict[str, Markup]:
    markups = {}
    markup = Markup()
    row = 0
    for _, element in ElementTree.iterparse(file):
        if element.tag == f"{_TABLE}table-row":
            _read_ods_row(element, row, markup)
            row += _count(element, "number-rows-repeated")
            element.clear()
        elif element.tag == f"{_TABLE}table":
            markups[element.get(f"{_TABLE}name", "")] = markup
            markup = Markup()
            row = 0
    return markups


def _read_ods_row(cells: ElementTree.Element, row: int, markup: Markup) -> None:
    column = 0
    for cell in cells:
        width = _count(cell, "number-columns-repeated")
        height = _count(cell, "number-rows-spanned")
        if height > 1:
            markup.spans.append(Span(range(row, row + height), range(column, column + width)))
        # For a result that is an empty text, LibreOffice writes only an empty paragraph.
        has_value = f"{_OFFICE}value-type" in cell.attrib or len(cell) > 0
        if f"{_TABLE}formula" in cell.attrib and not has_value:
            markup.unsaved_formulas.append(Cell(row, column))
        column += width


def _count(element: ElementTree.Element, attribute: str) -> int:
    return max(int(element.get(_TABLE + attribute, 1)), 1)


def _local_name(name: str) -> str:
    return name.rpartition("}")[2]
