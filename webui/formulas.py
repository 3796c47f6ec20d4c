"""Finds the formulas in Markdown, and marks them for the browser to typeset.

The usual plugins take prices and shell variables, such as `$HOME/$USER`, for formulas.
"""

import re
from collections.abc import Sequence
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

_MAX_LINES = 60
# No formula holds its own opener, so no text is read for more than one of a kind.
_INLINE = re.compile(
    r"""
      \\\( ((?: (?!\\\() . ){1,1000}?) \\\)
    | \\\[ \s? ((?: (?!\\\[) . | (?<=\\) \\ (?=\[) ){1,4000}?) \\\]
    | (?<!\$) \$\$ (?![),.;]) ([^$`]{1,4000}) \$\$ (?![\w$])
    | (?<![A-Za-z0-9\\$]) \$ (?! [\s"'{] | \d[\d.,]* \s [A-Za-z]{2} )
      ([^$`\n]{1,1000}) (?<![\s\\/:"(]) \$ (?![A-Za-z0-9_({])
    """,
    re.VERBOSE | re.DOTALL,
)
_MATH_SIGN = re.compile(
    r"\\[A-Za-z]{2}|[\w)}|'!] ?[=+<>^/*] ?[\w({|\\-]|\b[A-Za-z](_[\w{]|\(\w)|\w - \w|\|\w+\|"
)
_REGEX_SIGN = re.compile(r"\.[*+]|\\[dwsS][*+]|\[\^|\[(a-z|A-Z|0-9)|^\?:")
_PROSE = re.compile(r"\s[A-Za-z]{2,}\s")
_DISPLAY_GROUPS = (2, 3)
_CLOSERS = {"$$": "$$", "\\[": "\\]"}


def plugin(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "formula", _inline)
    parser.block.ruler.before("fence", "formula", _block, {"alt": ["paragraph", "list"]})
    parser.add_render_rule("formula", _render)


def match_inline(source: str, start: int, end: int) -> re.Match[str] | None:
    """Return the formula that begins at `start`, if there is one."""
    found = _INLINE.match(source, start, end)
    if not found or source.endswith(("s/", "\\"), 0, start) or not _is_math(found[0]):
        return None
    return found


def _is_math(written: str) -> bool:
    """Return whether the signs around a text mark a formula, and not escapes or prices."""
    opener, tex = written[:2], written[2:-2]
    if opener == "\\(":
        return not _REGEX_SIGN.search(tex)
    if opener == "\\[":
        return tex[:1].isspace() or bool(_MATH_SIGN.search(tex) and not _REGEX_SIGN.search(tex))
    if opener == "$$":
        return bool(_MATH_SIGN.search(tex)) or not _PROSE.search(tex)
    return True


def _inline(state: StateInline, silent: bool) -> bool:
    found = match_inline(state.src, state.pos, state.posMax)
    if not found:
        return False
    if not silent:
        token = state.push("formula", "span", 0)
        token.content, token.markup = found[found.lastindex or 0], found[0]
        token.meta["is_display"] = found.lastindex in _DISPLAY_GROUPS
    state.pos = found.end()
    return True


def _block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Read a formula on lines of its own, which may look like lists or tables."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] : state.eMarks[number]].strip()

    if state.is_code_block(start) or not (closer := _CLOSERS.get(line(start)[:2])):
        return False
    after_opener = state.src.index(line(start)[:2], state.bMarks[start]) + 2
    furthest = min(end, start + _MAX_LINES) - 1
    closer_at = state.src.find(closer, after_opener, state.eMarks[furthest])
    if closer_at < 0:
        return False
    last = start + state.src.count("\n", after_opener, closer_at)
    if state.src[closer_at + 2 : state.eMarks[last]].strip():
        return False
    source = "\n".join(map(line, range(start, last + 1)))
    tex = source[2:-2]
    if not tex.strip() or (last == start and not _is_math(source)):
        return False
    if not silent:
        token = state.push("formula", "div", 0)
        token.content, token.markup = tex, source
        token.meta["is_display"] = True
        state.line = last + 1
    return True


def _render(renderer: Any, tokens: Sequence[Token], at: int, *_: Any) -> str:
    """Return the formula as the model wrote it. That stays if it cannot be typeset."""
    token = tokens[at]
    kind = "formula display" if token.meta["is_display"] else "formula"
    return (
        f'<{token.tag} class="{kind}" data-tex="{escape(token.content)}">'
        f"{escape(token.markup)}</{token.tag}>"
    )
