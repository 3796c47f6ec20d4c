"""Reads Markdown's tables. A pipe in code or in a formula stays in its cell, and no cell is cut."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock

from corral.webui import formulas
from corral.webui.steps import spend

_RULE = re.compile(r"(?!- )[-:|][-:| \t]+")
_RULE_CELL = re.compile(r"(:?)-+(:?)")
_ALIGNMENTS = {(":", ""): "left", ("", ":"): "right", (":", ":"): "center"}
_SIGN = re.compile(r"\\\||[|\\$]|`+|<br ?/?>")
_CODE = re.compile(r"(`{1,3})(?!`).{1,1000}?(?<!`)\1(?!`)")


def plugin(parser: MarkdownIt) -> None:
    parser.block.ruler.at("table", _table, {"alt": ["paragraph"]})
    parser.add_render_rule("table_open", lambda *_: '<div class="scrolls"><table>')
    parser.add_render_rule("table_close", lambda *_: "</table></div>")


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Read a table. One with a row that is wider than its head is left as text."""
    if start + 1 >= end or state.is_code_block(start) or not _is_in_block(state, start + 1):
        return False
    alignments = _alignments(_line(state, start + 1))
    if not alignments or "|" not in _line(state, start):
        return False
    width = len(alignments)
    rows = [_cells(_line(state, start), width)]
    if len(rows[0]) != width:
        return False
    if silent:
        return True
    line = start + 2
    while line < end and _is_row(state, line, end):
        spend(state, 3 * width)  # A short row is filled with cells, of three tokens each.
        rows.append(_cells(_line(state, line), width))
        if len(rows[-1]) > width:
            return False
        line += 1
    state.push("table_open", "table", 1)
    _push_rows(state, "thead", "th", rows[:1], alignments)
    _push_rows(state, "tbody", "td", rows[1:], alignments)
    state.push("table_close", "table", -1)
    state.line = line
    return True


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].strip()


def _is_in_block(state: StateBlock, line: int) -> bool:
    return state.sCount[line] >= state.blkIndent and not state.is_code_block(line)


def _is_row(state: StateBlock, line: int, end: int) -> bool:
    if state.isEmpty(line) or not _is_in_block(state, line):
        return False
    other_blocks = state.md.block.ruler.getRules("blockquote")
    return not any(begins(state, line, end, True) for begins in other_blocks)


def _alignments(line: str) -> list[str]:
    """Return each column's alignment, or nothing if this is not the line under a table's head."""
    if not _RULE.fullmatch(line):
        return []
    alignments = []
    for cell in line.removeprefix("|").removesuffix("|").split("|"):
        found = _RULE_CELL.fullmatch(cell.strip())
        if not found:
            return []
        alignments.append(_ALIGNMENTS.get((found[1], found[2]), ""))
    return alignments


def _cells(row: str, width: int) -> list[str]:
    """Split a row. Backticks or dollars of two cells are no pair if the row fits only without."""
    cells = _split(row, keeps_spans=True)
    if len(cells) >= width:
        return cells
    at_every_pipe = _split(row, keeps_spans=False)
    return at_every_pipe if len(at_every_pipe) == width else cells


def _split(row: str, *, keeps_spans: bool) -> list[str]:
    cells: list[list[str]] = [[]]
    at = 0
    while sign := _SIGN.search(row, at):
        cells[-1].append(row[at : sign.start()])
        at = sign.end()
        code = _CODE.match(row, sign.start()) if keeps_spans else None
        formula = formulas.match_inline(row, sign.start(), len(row)) if keeps_spans else None
        if code:
            cells[-1].append(_unescaped(code[0]))
            at = code.end()
        elif formula:
            cells[-1].append(formula[0])
            at = formula.end()
        elif sign[0] == "|":
            cells.append([])
        elif sign[0].startswith("<"):  # It may be meant as a break or as text, so it is both.
            cells[-1].append(f"{sign[0]}\n")
        else:
            cells[-1].append(_unescaped(sign[0]))
    cells[-1].append(row[at:])
    texts = ["".join(parts) for parts in cells]
    if not texts[0]:
        del texts[0]
    if texts and not texts[-1]:
        del texts[-1]
    return [text.strip() for text in texts]


def _unescaped(text: str) -> str:
    """Return a text with `|` for `\\|`. Beside a bare pipe, the backslash is meant."""
    has_bare_pipe = text.count("|") > text.count("\\|")
    return text if has_bare_pipe else text.replace("\\|", "|")


def _push_rows(
    state: StateBlock, section: str, tag: str, rows: list[list[str]], alignments: list[str]
) -> None:
    if not rows:
        return
    state.push(f"{section}_open", section, 1)
    for row in rows:
        state.push("tr_open", "tr", 1)
        for at, alignment in enumerate(alignments):
            cell = state.push(f"{tag}_open", tag, 1)
            if alignment:
                cell.attrSet("style", f"text-align:{alignment}")
            inline = state.push("inline", "", 0)
            inline.content = row[at] if at < len(row) else ""
            inline.children = []
            state.push(f"{tag}_close", tag, -1)
        state.push("tr_close", "tr", -1)
    state.push(f"{section}_close", section, -1)
