"""Renders an answer's Markdown without losing a character that the model meant as text.

CommonMark would show `2*3*4` as 234 and `__init__.py` as init.py. So here stars mark emphasis only
around words, while underscores, backslashes, entities and link definitions are always text.
"""

import functools
import re
from collections.abc import Sequence
from html import escape
from typing import Any

from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from corral.webui import formulas

# Longer texts are shown as they are, because rendering them would hold a thread for seconds.
_MAX_RENDERED, _MAX_HIGHLIGHTED = 300_000, 50_000
# What stands before and after a run of stars that opens or closes emphasis. Chinese and Japanese
# have no spaces between words, so any letter beyond Latin, Greek and Cyrillic may touch it.
_OPENS = re.compile(r"""[\s(\["'~«\u2000-\U0010ffff-][^\s)\],/;]""")
_CLOSES = re.compile(r"""[^\s(\[/][\s.,;:!?)\]"'~/»\u2000-\U0010ffff-]""")
_NAME_OR_GLOB = re.compile(r"\*+\.\w")


def render_blocks(source: str) -> list[str]:
    """Return the HTML of each top-level block. It holds no HTML or image from the source."""
    if len(source) > _MAX_RENDERED:
        return [_as_it_is(source)]
    tokens = _MARKDOWN.parse(source)
    # markdown-it leaves out what is nested deeper than its limit.
    if any(token.level >= _MARKDOWN.options["maxNesting"] - 1 for token in tokens):
        return [_as_it_is(source)]
    return [
        _MARKDOWN.renderer.render(block.to_tokens(), _MARKDOWN.options, {})
        for block in SyntaxTreeNode(tokens).children
    ]


def _as_it_is(source: str) -> str:
    return f'<p class="plain">{escape(source)}</p>'


def _emphasis(state: StateInline, silent: bool) -> bool:
    start = state.pos
    if state.src[start] != "*" or not rules_inline.emphasis.tokenize(state, silent):
        return False
    before, after = state.src[start - 1 : start] or " ", state.src[state.pos : state.pos + 1] or " "
    is_glob = state.pos - start == 1 and _NAME_OR_GLOB.match(state.src, start)
    for star in state.delimiters[start - state.pos :]:
        star.open = bool(_OPENS.match(before + after)) and not is_glob
        star.close = bool(_CLOSES.match(before + after)) and not is_glob
    return True


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Read a table, unless a row has more cells than the head, because those would be dropped."""
    tokens = len(state.tokens)
    if not (found := rules_block.table(state, start, end, silent)) or silent:
        return found
    rows = state.getLines(start, state.line, state.blkIndent, keepLastLF=False).split("\n")
    widths = [len(escapedSplit(row.strip().removeprefix("|").removesuffix("|"))) for row in rows]
    if max(widths) > widths[0]:
        del state.tokens[tokens:]
        state.line = start
        return False
    return True


@functools.lru_cache(maxsize=64)
def _highlighted(code: str, language: str) -> str:
    try:
        lexer = get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return escape(code)
    if len(code) > _MAX_HIGHLIGHTED:
        return escape(code)
    return highlight(code, lexer, HtmlFormatter(nowrap=True, classprefix="hl-"))


def _code(renderer: RendererHTML, tokens: Sequence[Token], at: int, *_: Any) -> str:
    info = tokens[at].info.strip()
    return (
        f'<div class="code"><div class="code-head"><span>{escape(info)}</span>'
        '<button data-copy aria-label="Copy code">Copy</button></div>'
        # A browser drops the first line break after <pre>.
        f"<pre>\n{_highlighted(tokens[at].content, info.partition(' ')[0])}</pre></div>"
    )


def _link(renderer: RendererHTML, tokens: Sequence[Token], at: int, *_: Any) -> str:
    return f'<a{renderer.renderAttrs(tokens[at])} target="_blank" rel="noopener noreferrer">'


def _list_item(renderer: RendererHTML, tokens: Sequence[Token], at: int, *_: Any) -> str:
    """Keep the model's own number, where a browser would count on from the first."""
    return f'<li value="{number}">' if (number := tokens[at].info) else "<li>"


def _parser() -> MarkdownIt:
    # With the image rule off, an image becomes a link, so the browser does not load it.
    parser = MarkdownIt("js-default", {"html": False}).use(formulas.plugin)
    parser.disable(["image", "escape", "entity", "reference", "lheading"])
    parser.inline.ruler.at("emphasis", _emphasis)
    parser.block.ruler.at("table", _table, {"alt": ["paragraph"]})
    parser.add_render_rule("fence", _code)
    parser.add_render_rule("code_block", _code)
    parser.add_render_rule("link_open", _link)
    parser.add_render_rule("list_item_open", _list_item)
    parser.add_render_rule("softbreak", lambda *_: "<br>")
    parser.add_render_rule("table_open", lambda *_: '<div class="scrolls"><table>')
    parser.add_render_rule("table_close", lambda *_: "</table></div>")
    return parser


_MARKDOWN = _parser()
