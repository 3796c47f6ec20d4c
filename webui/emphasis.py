"""Decides which stars and tildes of an answer are markup. In doubt, they stay as text.

A pair is markup only if each mark stands at the edge of a word, and the pair surrounds prose.
"""

import re
import unicodedata
from dataclasses import dataclass

from markdown_it import MarkdownIt, rules_inline
from markdown_it.rules_inline import StateInline
from markdown_it.rules_inline.state_inline import Delimiter

from corral.webui.steps import spend

_CHARACTERS_PER_STEP = 64
_LOOK_BACK = 80

# What stands before and after a run of marks that opens or closes a pair.
_OPENS = re.compile(r"""[\s(\["'~*«\u2000-\U0010ffff-][^\s)\],/;]""")
_CLOSES = re.compile(r"""[^\s(\[/][\s.,;:!?)\]"'~*/<»\u2000-\U0010ffff-]""")
_EXTENSION = re.compile(r"\.\w")
_CODE_SPAN = re.compile(r"`[^`]*`|\]\([^()\s]*\)")
_LABEL = re.compile(r"^\w{1,3}\)")
_CODE_SIGN = re.compile(r"[=+{}<>_\\|^]|&&|/\W|\w\[")
_STATEMENT = re.compile(r"\w+(\[\w*\])?;")
_WORD = re.compile(r"\w+")
_TYPE = re.compile(r"char|int|void|float|double|bool|const|unsigned|struct|auto|FILE|\w+_t")
_COMMAND = re.compile(
    r"(?<!\S)(--?[A-Za-z][\w-]*|ls|rm|cp|mv|e?grep|rg|dir|del|glob|LIKE|SELECT) +$"
)


@dataclass(frozen=True)
class _Run:
    """Where a run of equal marks stands in the source."""

    start: int
    end: int


def plugin(parser: MarkdownIt) -> None:
    parser.inline.ruler.at("emphasis", _read_marks)
    parser.inline.ruler.at("strikethrough", lambda state, silent: False)
    parser.inline.ruler2.after("balance_pairs", "doubts", _undo_doubtful_pairs)


def _read_marks(state: StateInline, silent: bool) -> bool:
    """Read a run of stars or tildes, and note whether it may open or close a pair."""
    start = state.pos
    mark = state.src[start]
    known = len(state.delimiters)
    rule = rules_inline.emphasis if mark == "*" else rules_inline.strikethrough
    if mark not in "*~" or not rule.tokenize(state, silent):
        return False
    before = state.src[start - 1 : start] or " "
    after = state.src[state.pos : state.pos + 1] or " "
    can_open = bool(_OPENS.match(before + after))
    can_close = bool(_CLOSES.match(before + after))
    is_single = state.pos - start == 1
    # Chinese and Japanese have no spaces, so bold may touch their letters. A star there multiplies.
    if is_single or mark == "~":
        can_open = can_open and not _is_operand(before)
        can_close = can_close and not _is_operand(after)
    if is_single and _EXTENSION.match(state.src, state.pos):
        can_open = can_close = False
    for delimiter in state.delimiters[known:]:
        delimiter.open = can_open
        delimiter.close = can_close
        state.tokens[delimiter.token].meta["run"] = _Run(start, state.pos)
    return True


def _is_operand(character: str) -> bool:
    return character.isalnum() or unicodedata.category(character) == "Sm"


def _undo_doubtful_pairs(state: StateInline) -> None:
    in_links = [meta["delimiters"] for meta in state.tokens_meta if meta and "delimiters" in meta]
    for delimiters in (state.delimiters, *in_links):
        _undo_among(state, delimiters)


def _undo_among(state: StateInline, delimiters: list[Delimiter]) -> None:
    runs: list[_Run] = [state.tokens[each.token].meta["run"] for each in delimiters]
    pairs = {at: each.end for at, each in enumerate(delimiters) if each.end >= 0}
    paired = {*pairs, *pairs.values()}
    # Half a run is no markup, as in `**p, q*`.
    broken = {run for at, run in enumerate(runs) if at not in paired}
    for first, last in pairs.items():
        opener, closer = runs[first], runs[last]
        spend(state, (closer.start - opener.end) // _CHARACTERS_PER_STEP)
        if opener in broken or closer in broken or not _surrounds_prose(state.src, opener, closer):
            delimiters[first].end = -1


def _surrounds_prose(source: str, opener: _Run, closer: _Run) -> bool:
    before = source[max(0, opener.start - _LOOK_BACK) : opener.start].rpartition("\n")[2]
    after = source[closer.end : closer.end + 1]
    inside = _CODE_SPAN.sub("code", source[opener.end : closer.start])
    if "\n" in inside or not _is_balanced(inside) or _STATEMENT.match(inside):
        return False
    is_single = min(opener.end - opener.start, closer.end - closer.start) == 1
    if _is_declaration(before, inside, is_single=is_single):
        return False
    if not is_single:
        return True
    # Single stars are also wildcards, pointers and products.
    is_pattern = before.endswith(('"', "'", "-")) or after == "/" or _COMMAND.search(before)
    return not is_pattern and not _CODE_SIGN.search(inside) and any(map(str.isalpha, inside))


def _is_balanced(text: str) -> bool:
    text = _LABEL.sub("", text)
    return text.count("(") == text.count(")") and text.find("(") <= text.find(")")


def _is_declaration(before: str, inside: str, *, is_single: bool) -> bool:
    """Return whether a pair's marks belong to two pointers, as in `char *p, int* q`."""
    words = _WORD.findall(inside)
    earlier = _WORD.findall(before)
    if len(words) < 2 or not earlier:
        return False
    types = [word for word in (earlier[-1], words[-1]) if _TYPE.fullmatch(word)]
    is_list = "," in inside or ";" in inside
    if len(types) == 2 or (is_list and earlier[-1] == words[-1]):
        return True
    is_in_call = before.count("(") > before.count(")") and words[-1][0].isupper()
    if is_single:
        return bool(types) or (is_list and is_in_call)
    return is_list and bool(types)
