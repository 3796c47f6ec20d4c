"""Writes a Word file's formulas on one line. Their signs and brackets are not among their text."""

from collections.abc import Callable
from typing import Any

from docx.oxml.ns import qn

_OPERATORS = {"num": "", "den": "/", "sup": "^", "sub": "_"}
FORMULA_PARTS = {*_OPERATORS, "d", "rad", "nary"}


def formula_text(name: str, element: Any, text_of: Callable[[Any], str]) -> str:
    """Return one of `FORMULA_PARTS` as text. `text_of` gives that of an element's children."""
    if name in _OPERATORS:
        return _with_operator(_OPERATORS[name], text_of(element))
    terms = [text_of(term) for term in element.iterfind(qn("m:e"))]

    def part(tag: str) -> str:
        return "".join(map(text_of, element.iterfind(qn(f"m:{tag}"))))

    def sign(tag: str, default: str) -> str:
        given = element.find(f"{qn(f'm:{name}Pr')}/{qn(f'm:{tag}')}")
        return default if given is None else str(given.get(qn("m:val"), ""))

    if name == "d":
        return sign("begChr", "(") + sign("sepChr", "|").join(terms) + sign("endChr", ")")
    if name == "rad":
        degree = part("deg")
        return _with_operator(f"√[{degree}]" if degree else "√", "".join(terms))
    limits = _with_operator("_", part("sub")) + _with_operator("^", part("sup"))
    return f"{sign('chr', '∫')}{limits} {''.join(terms)}"


def _with_operator(operator: str, operand: str) -> str:
    if not operand:
        return ""
    return operator + (operand if operand.isalnum() else f"({operand})")
