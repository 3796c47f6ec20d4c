"""Renders an answer's Markdown without losing a character that the model meant as text.

CommonMark would show `2*3*4` as 234 and `__init__.py` as init.py. So here stars mark emphasis only
around words, while underscores, backslashes, entities and link definitions are always text.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import Any

from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.parser_inline import ParserInline
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_all_lexers, get_lexer_by_name

from corral.webui import formulas

# Longer texts are shown as they are, because rendering them would hold a thread for seconds.
_MAX_RENDERED, _MAX_HIGHLIGHTED = 300_000, 50_000
# markdown-it reads some texts again and again, and fills short rows with cells. Ordinary answers
# take a small part of these steps, and a text that needs more is also shown as it is.
_FREE_STEPS, _STEPS_PER_CHARACTER = 50_000, 2
_CHARACTERS_PER_STEP = 16
# Pygments would search every installed package for any other name.
_LANGUAGES = {alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases}
# What stands before and after a run of stars that opens or closes emphasis. Chinese and Japanese
# have no spaces between words, so any letter beyond Latin, Greek and Cyrillic may touch it.
_OPENS = re.compile(r"""[\s(\["'~«\u2000-\U0010ffff-][^\s)\],/;]""")
_CLOSES = re.compile(r"""[^\s(\[/][\s.,;:!?)\]"'~/»\u2000-\U0010ffff-]""")
_NAME_OR_GLOB = re.compile(r"\*+\.\w")
# Lines that only look like a block: `>>> f()` and `>= 5`, and the fields of a crontab.
_NO_QUOTE = re.compile(r">\S")
_NO_LIST = re.compile(r"[*+-] +[*+-] ")
_NO_RULER = re.compile(r"(\* ){3}")
_SCHEMES = ("http://", "https://", "mailto:")

BlockRule = Callable[[StateBlock, int, int, bool], bool]


class _TooCostly(Exception):
    pass


def render_blocks(source: str) -> list[str]:
    """Return the HTML of each top-level block. It holds no HTML or image from the source."""
    if len(source) > _MAX_RENDERED:
        return [as_plain_text(source)]
    steps = _FREE_STEPS + _STEPS_PER_CHARACTER * len(source)
    try:
        tokens = _MARKDOWN.parse(source, {"steps_left": steps})
    except _TooCostly:
        return [as_plain_text(source)]
    # markdown-it leaves out what is nested deeper than its limit.
    if any(token.level >= _MARKDOWN.options["maxNesting"] - 1 for token in tokens):
        return [as_plain_text(source)]
    return [_MARKDOWN.renderer.render(block, _MARKDOWN.options, {}) for block in _blocks(tokens)]


def _blocks(tokens: list[Token]) -> Iterator[list[Token]]:
    start = 0
    for end, token in enumerate(tokens, 1):
        if token.level == 0 and token.nesting <= 0:
            yield tokens[start:end]
            start = end


def as_plain_text(source: str) -> str:
    return f'<p class="plain">{escape(source)}</p>'


def _spend(state: StateBlock | StateInline, steps: int) -> None:
    state.env["steps_left"] -= steps
    if state.env["steps_left"] < 0:
        raise _TooCostly


def _count_line(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Spend steps whenever the rules are tried on a line. This rule never matches."""
    _spend(state, 1 + (state.eMarks[start] - state.bMarks[start]) // _CHARACTERS_PER_STEP)
    return False


class _CountingInlineParser(ParserInline):
    """Spends a step for each token that it passes in looking for the end of a link."""

    def skipToken(self, state: StateInline) -> None:
        _spend(state, 1)
        super().skipToken(state)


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


def _line_break(state: StateInline, silent: bool) -> bool:
    """Read a line break, and leave the next line its indentation."""
    if state.src[state.pos] != "\n":
        return False
    if not silent:
        state.push("softbreak", "br", 0)
    state.pos += 1
    return True


def _unless(pattern: re.Pattern[str], rule: BlockRule) -> BlockRule:
    """Return a rule that passes over the lines which begin with the pattern."""

    def guarded(state: StateBlock, start: int, end: int, silent: bool) -> bool:
        first = state.bMarks[start] + state.tShift[start]
        return not pattern.match(state.src, first) and rule(state, start, end, silent)

    return guarded


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Read a table, unless a row has more cells than the head, because those would be dropped."""
    tokens = len(state.tokens)
    if not (found := rules_block.table(state, start, end, silent)) or silent:
        return found
    _spend(state, len(state.tokens) - tokens)
    rows = state.getLines(start, state.line, state.blkIndent, keepLastLF=False).split("\n")
    widths = [len(escapedSplit(row.strip().removeprefix("|").removesuffix("|"))) for row in rows]
    if max(widths) > widths[0]:
        del state.tokens[tokens:]
        state.line = start
        return False
    return True


@functools.lru_cache(maxsize=64)
def _highlighted(code: str, language: str) -> str:
    if language.lower() not in _LANGUAGES or len(code) > _MAX_HIGHLIGHTED:
        return escape(code)
    lexer = get_lexer_by_name(language, stripnl=False, ensurenl=False)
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


def _bullet_list(renderer: RendererHTML, tokens: Sequence[Token], at: int, *_: Any) -> str:
    """Tell the style sheet the model's own marker, since + and - may mean added and removed."""
    return f'<ul data-marker="{tokens[at].markup}">'


def _list_item(renderer: RendererHTML, tokens: Sequence[Token], at: int, *_: Any) -> str:
    """Keep the model's own number, where a browser would count on from the first."""
    return f'<li value="{number}">' if (number := tokens[at].info) else "<li>"


def _parser() -> MarkdownIt:
    parser = MarkdownIt("js-default", {"html": False})
    parser.inline = _CountingInlineParser()
    parser.use(formulas.plugin)
    # With the image rule off, an image becomes a link, so the browser does not load it.
    parser.disable(["image", "escape", "entity", "reference", "lheading"])
    parser.inline.ruler.at("emphasis", _emphasis)
    parser.inline.ruler.at("newline", _line_break)
    # Any other link is more likely code, such as `handlers[name](event)`.
    parser.validateLink = lambda url: url.lower().startswith(_SCHEMES)  # type: ignore[method-assign]
    for name, pattern, rule, ends in (
        ("blockquote", _NO_QUOTE, rules_block.blockquote, ["paragraph", "blockquote", "list"]),
        ("hr", _NO_RULER, rules_block.hr, ["paragraph", "blockquote", "list"]),
        ("list", _NO_LIST, rules_block.list_block, ["paragraph", "blockquote"]),
    ):
        parser.block.ruler.at(name, _unless(pattern, rule), {"alt": ends})
    parser.block.ruler.at("table", _table, {"alt": ["paragraph"]})
    parser.block.ruler.before(
        "table", "count", _count_line, {"alt": ["paragraph", "blockquote", "list"]}
    )
    parser.add_render_rule("fence", _code)
    parser.add_render_rule("code_block", _code)
    parser.add_render_rule("link_open", _link)
    parser.add_render_rule("bullet_list_open", _bullet_list)
    parser.add_render_rule("list_item_open", _list_item)
    parser.add_render_rule("softbreak", lambda *_: "<br>")
    parser.add_render_rule("table_open", lambda *_: '<div class="scrolls"><table>')
    parser.add_render_rule("table_close", lambda *_: "</table></div>")
    return parser


_MARKDOWN = _parser()
