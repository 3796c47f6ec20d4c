"""A custom tool's grammar, enforced inside the string of a call in each kind of format."""

import json

import pytest

from corral.gateway.api.responses.tools import ResponsesTool
from corral.gateway.constraints.calls import ToolUse
from corral.gateway.constraints.compiler import compile_recipe
from corral.gateway.constraints.outline import ChatTurn, outline
from corral.gateway.constraints.probing import accepts
from corral.protocol.wire import Submit
from tests.support.dialogues import call, calling, user
from tests.support.families import KINDS, family, grammars

QUESTION = [user("Go on.")]
EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?
edit: "FILE " /(.+)/ LF (("+" | "-") /(.*)/ LF)+
%import common.LF
"""
SUMS = r"""
start: sum
sum: sum "+" term | term
?term: INT | ESCAPED_STRING | "(" sum ")" -> group
%import common.INT
%import common.ESCAPED_STRING
%ignore " "
"""
CASES = {
    "edits": (
        ("lark", EDITS),
        ['BEGIN\nFILE a.py\n-x = "\\n"\n+\t🦩 </b>\nFILE b\n+\nEND\n', "BEGIN\nFILE a\n+a\nEND"],
        ["BEGIN\nEND\n", "BEGIN\nFILE a\nx\nEND\n", "BEGIN\\nFILE a\\n+a\\nEND"],
    ),
    "sums": (("lark", SUMS), ["1", '1 + ("a\\"" + (3))+4'], ["1 +", "(1", "a"]),
    "repeats": (("lark", 'start: ("a".."c")~ 2 .. 3 ["x"i]'), ["ab", "cabX"], ["a", "abca", "ad"]),
    "regex": (("regex", r'^\d+ "\\\w"\n$'), ['12 "\\a"\n'], ['12 "a"\n', '12 "\\a"']),
}


def compiled(kind, syntax, definition):
    kin, form = family(kind), {"type": "grammar", "syntax": syntax, "definition": definition}
    tool = ResponsesTool(type="custom", name="run", format=form).to_tool("tools[0]")
    replies = kin.model.builder(with_tools=True).replies.syntax
    turn = ChatTurn(replies, replies.start_after(kin.render(QUESTION, None, prompt=True)))
    use = ToolUse({"tools[0]": tool}, required=False, parallel=True)
    return compile_recipe(outline(None, use, turn, space_first=False))


def verdicts(kind, grammar, texts):
    """For each text, whether a model can write it, and whether it passes the final check."""
    kin, result = family(kind), compiled(kind, *grammar)
    start = grammars(kind).matcher(Submit([0], 9999, grammar=result.grammar))._state
    for text in texts:
        arguments = json.dumps({"input": text}, ensure_ascii=False)
        turn = calling(call("call00000", "run", arguments), content="")
        ids, state = kin.tokenizer.encode(kin.reply(QUESTION, turn, None)), start.deep_copy()
        is_admitted = state.try_consume_tokens(ids) == len(ids) and state.is_accepting()
        yield is_admitted, accepts(result.checked[0].lark, text)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", KINDS)
def test_only_sentences_of_the_grammar_can_be_written(kind, case):
    grammar, valid, invalid = CASES[case]
    is_only_checked = kind == "lfm2_5"  # A string in Python's quotes cannot follow a pattern.
    expected = [(True, True)] * len(valid) + [(is_only_checked, False)] * len(invalid)
    assert list(verdicts(kind, grammar, valid + invalid)) == expected


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3"])
def test_a_sentence_may_hold_the_marker_that_closes_it(kind):
    text = "BEGIN\nFILE a.xml\n+<parameter>x</parameter>\n+</tool_call>\nEND\n"
    assert list(verdicts(kind, ("lark", EDITS), [text])) == [(True, True)]


def test_nesting_too_deep_for_the_mask_is_left_to_the_check():
    deep = "(" * 40 + "1" + ")" * 40
    found = verdicts("qwen3", ("lark", SUMS), [deep, deep[:-1]])
    assert list(found) == [(True, True), (True, False)]


@pytest.mark.parametrize(
    ("definition", "valid", "invalid"),
    [
        ("start: ESCAPED_STRING\nESCAPED_STRING: /'[a-z]*'/", "'a'", '"a"'),
        ('start: S\nS: "b" ESCAPED_STRING\n%import common.ESCAPED_STRING', 'b"\\""', 'b"""'),
        (r"start: /\w+/", "é", "-"),
    ],
)
def test_terminals_mean_what_they_mean_in_lark(definition, valid, invalid):
    found = verdicts("qwen3", ("lark", definition), [valid, invalid])
    assert list(found) == [(True, True), (False, False)]


def test_a_grammar_that_ignores_more_than_a_regex_holds_is_left_to_the_check():
    fillers = " | ".join(f'"--{number}--"' for number in range(2000))
    grammar = ("lark", f'start: "a" "b"\nFILLER: {fillers}\n%ignore FILLER')
    assert list(verdicts("qwen3", grammar, ["a--7--b", "ba"])) == [(True, True), (True, False)]


def test_a_grammar_with_llguidances_extensions_is_left_to_the_check():
    grammar = ("lark", 'start: "n=" /[0-9]/{1,3}')
    assert list(verdicts("qwen3", grammar, ["n=1", "n=a"])) == [(True, True), (True, False)]
