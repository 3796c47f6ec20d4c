"""Tells a row of units below a table's header from a first record."""

import re

from corral.records.header import is_number

_LONGEST_LABEL = 40
_CURRENCY = (
    r"[A-Z]{0,2}[$€£¥₹₩₽]|AUD|BRL|CAD|CHF|CNY|CZK|DKK|EUR|GBP|HKD|INR|JPY|KRW|MXN|NOK|NZD|PLN|RUB"
    r"|SEK|SGD|TRY|USD|ZAR"
)
_METRIC = r"[nµμumcdhkMGT]?(?:m|g|s|l|L|t|Hz|Wh|W|V|Pa|J|bar|mol|cal|bit)|[mk][AN]|[kKMGT]i?B"
_WORD = (
    r"(?i:(?:byte|cent|count|day|degree|dollar|euro|gram|hour|hr|item|kilogram|lb|litre|liter|meter"
    r"|metre|mile|min|minute|month|number|pc|percent|piece|point|pt|sec|second|token|unit|week|word"
    r"|year|yr)s?|feet|float|ft|ha|int|integer|mph|oz|ppm|px|rpm)"
)
_SIMPLE_UNIT = rf"(?:[kM]?(?:{_CURRENCY})|{_METRIC}|{_WORD}|[%‰h℃℉㎡]|°[CF]?)[²³23]?"
_UNIT = re.compile(rf"(?:in )?{_SIMPLE_UNIT}(?: ?(?:/|per) ?{_SIMPLE_UNIT})*")
_BRACKETED = re.compile(r"\([^()]+\)|\[[^][{}\"]+\]")
_TYPE = re.compile(r"date|id|label|name|str|string|text|type|units?", re.IGNORECASE)
_NO_UNIT = ("-", "–", "—")


def is_units_row(cells: list[str], below: list[list[str]]) -> bool:
    """Return whether a first row says what its columns hold, and is unlikely to be a record.

    Words above numbers are not enough: `Ann,absent` is a record, and so is `Japan's money?,JPY`.
    """
    above_numbers = []
    above_text = []
    for index, cell in enumerate(cells):
        if cell and _has_numbers(below, index):
            above_numbers.append(cell)
        elif cell:
            above_text.append(cell)
    if len(cells) == 1 or not above_numbers or any(map(is_number, above_numbers)):
        return False
    if not above_text and not all(cells) and len(below) > 1:
        return True
    if any(len(cell) > _LONGEST_LABEL for cell in cells):
        return False
    if above_text and all(map(_describes_text, above_text)):
        return True
    units = sum(map(_is_unit, above_numbers))
    return units > 1 or (units == 1 and all(map(_is_label, above_text)))


def _has_numbers(rows: list[list[str]], index: int) -> bool:
    values = [cells[index] for cells in rows if cells[index]]
    return bool(values) and all(map(is_number, values))


def _is_unit(cell: str) -> bool:
    return bool(_UNIT.fullmatch(cell) or _BRACKETED.fullmatch(cell))


def _describes_text(cell: str) -> bool:
    """Return whether a cell names a kind of text, or says that its column has no unit."""
    return cell in _NO_UNIT or bool(_TYPE.fullmatch(cell) or _BRACKETED.fullmatch(cell))


def _is_label(cell: str) -> bool:
    """Return whether a cell is a word or two, and no sentence."""
    return _describes_text(cell) or (len(cell.split()) <= 2 and cell[-1] not in ".?!。？！")
