"""Renders an answer's Markdown without losing a character that the model meant as text.

CommonMark would show `2*3*4` as 234 and `__init__.py` as init.py. So here a rule applies only where
it is sure to be meant. Underscores, backslashes, entities and link definitions are always text.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import Any

from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_all_lexers, get_lexer_by_name

from corral.webui import emphasis, formulas, steps, tables

# Longer texts are shown as they are, because rendering them would hold a thread for seconds.
_MAX_RENDERED, _MAX_HIGHLIGHTED = 300_000, 50_000
# Pygments would search every installed package for any other name.
_LANGUAGES = {alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases}
# Lines that only look like the start of a block.
_NO_QUOTE = re.compile(
    r"""
      > \S                            # >>> f(), or >= 5
    | > [ ]* $
    | > [ ] \d \S* ([ ] \w+)? [ ]* $  # > 5 kg
    """,
    re.VERBOSE,
)
_NO_LIST = re.compile(
    r"""
      [*+-] [ ]+ [*+-] ([ ] | $)      # the fields of a crontab
    | \d+ [.)] [ ]+ \d+ [.)]          # a date
    | ([*+-] | \d+ [.)]) \s* $        # a sign or a number alone
    """,
    re.VERBOSE,
)
_NO_FIRST_ITEM = re.compile(r"\d{3}|0\d")
_NO_RULER = re.compile(r"_|(\* ?){3} ?\*")
_NO_HEADING = re.compile(r"#+\s*$|# [a-z]\S* +\S")  # The second is a comment, or "# of rows".
_NO_FENCE = re.compile(r"~(?!~~ ?[\w+#-]* *$)")
_PLAIN_NUMBER = re.compile(r"[1-9]?\d\.")
_AMOUNT = re.compile(r"[$€£]?\d[\d.,]*%?")
_SCHEMES = ("http://", "https://", "mailto:")

BlockRule = Callable[[StateBlock, int, int, bool], bool]


def render_blocks(source: str) -> list[str]:
    """Return the HTML of each top-level block. It holds no HTML or image from the source."""
    if len(source) > _MAX_RENDERED:
        return [as_plain_text(source)]
    try:
        tokens = _MARKDOWN.parse(source, steps.allowance(source))
    except steps.TooManySteps:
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


def _link_with_text(state: StateInline, silent: bool) -> bool:
    """Read a link, unless it has no text or no address, as in `handlers[name]()`."""
    start = state.pos
    if not rules_inline.link(state, True):
        return False
    label, _, target = state.src[start + 1 : state.pos].rpartition("](")
    if not label.strip() or not target.lstrip(" <").lower().startswith(_SCHEMES):
        state.pos = start
        return False
    if silent:
        return True
    state.pos = start
    return rules_inline.link(state, False)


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
        return not _begins_with(pattern, state, start) and rule(state, start, end, silent)

    return guarded


def _begins_with(pattern: re.Pattern[str], state: StateBlock, line: int) -> bool:
    first = state.bMarks[line] + state.tShift[line]
    return bool(pattern.match(state.src, first, state.eMarks[line]))


def _list(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Read a list, unless it would begin with a number such as a year."""
    is_in_list = state.listIndent >= 0
    if not is_in_list and _begins_with(_NO_FIRST_ITEM, state, start):
        return False
    return rules_block.list_block(state, start, end, silent)


def _heading(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Read a heading, and leave it the signs at its end, as in `## C #`."""
    if not rules_block.heading(state, start, end, silent):
        return False
    if not silent:
        line = state.src[state.bMarks[start] + state.tShift[start] : state.eMarks[start]]
        state.tokens[-2].content = line.lstrip("#").strip()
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
    bracket = "&lt;" if tokens[at].markup == "autolink" else ""
    attributes = renderer.renderAttrs(tokens[at])
    return f'{bracket}<a{attributes} target="_blank" rel="noopener noreferrer">'


def _link_end(renderer: RendererHTML, tokens: Sequence[Token], at: int, *_: Any) -> str:
    return "</a>&gt;" if tokens[at].markup == "autolink" else "</a>"


def _bullet_list(renderer: RendererHTML, tokens: Sequence[Token], at: int, *_: Any) -> str:
    """Tell the style sheet the model's own marker, since + and - may mean added and removed."""
    return f'<ul data-marker="{tokens[at].markup}">'


def _list_item(renderer: RendererHTML, tokens: Sequence[Token], at: int, *_: Any) -> str:
    """Keep the model's own marker. One that a browser would change or clip is written as text."""
    number = tokens[at].info
    marker = number + tokens[at].markup
    if _PLAIN_NUMBER.fullmatch(marker):
        return f'<li value="{number}">'
    is_empty = tokens[at + 1].type == "list_item_close"
    # Before an amount, the marker may be its sign.
    if number or is_empty or _AMOUNT.fullmatch(tokens[at + 2].content):
        return f'<li class="marked"><span class="marker">{marker} </span>'
    return "<li>"


def _parser() -> MarkdownIt:
    parser = MarkdownIt("js-default", {"html": False})
    parser.inline = steps.CountingInlineParser()
    parser.use(emphasis.plugin).use(tables.plugin)
    # With the image rule off, an image becomes a link, so the browser does not load it.
    parser.disable(["image", "escape", "entity", "reference", "lheading"])
    parser.inline.ruler.at("link", _link_with_text)
    parser.inline.ruler.at("newline", _line_break)
    # Any other link is more likely code, such as `handlers[name](event)`.
    parser.validateLink = lambda url: url.lower().startswith(_SCHEMES)  # type: ignore[method-assign]
    parser.normalizeLinkText = lambda link: link  # type: ignore[method-assign]
    ends_all = ["paragraph", "blockquote", "list"]
    for name, pattern, rule, ends in (
        ("blockquote", _NO_QUOTE, rules_block.blockquote, ends_all),
        ("hr", _NO_RULER, rules_block.hr, ends_all),
        ("fence", _NO_FENCE, rules_block.fence, ends_all),
        ("heading", _NO_HEADING, _heading, ["paragraph", "blockquote"]),
        ("list", _NO_LIST, _list, ["paragraph", "blockquote"]),
    ):
        parser.block.ruler.at(name, _unless(pattern, rule), {"alt": ends})
    parser.use(formulas.plugin)
    parser.block.ruler.before("table", "count", steps.count_line, {"alt": ends_all})
    parser.add_render_rule("fence", _code)
    parser.add_render_rule("code_block", _code)
    parser.add_render_rule("link_open", _link)
    parser.add_render_rule("link_close", _link_end)
    parser.add_render_rule("bullet_list_open", _bullet_list)
    parser.add_render_rule("list_item_open", _list_item)
    parser.add_render_rule("softbreak", lambda *_: "<br>")
    return parser


_MARKDOWN = _parser()
