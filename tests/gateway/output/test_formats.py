"""Every template's own way to write reasoning and calls is learnt, read back and enforced."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.gateway.api.native.counting import Chat
from corral.gateway.constraints.calls import ToolUse
from corral.gateway.constraints.compiler import compile_recipe
from corral.gateway.constraints.outline import ChatTurn, outline
from corral.gateway.output.options import AnswerFormat, OutputOptions, Stops
from corral.gateway.output.stream import OutputStream
from corral.gateway.prompt.conversation import Tool
from corral.gateway.prompt.encoding import Prompt
from corral.model.tokenizer import joined
from corral.protocol.wire import Output, Submit
from corral.settings import Limits
from corral.workers.sampling.grammar import Grammars
from tests.support import models
from tests.support.dialogues import call, result, tool, user
from tests.support.families import CALLERS, family

QUESTION = [user("Go on.")]
STRING, ANY = {"type": "string"}, {}
NOTE = {
    "type": "object",
    "properties": {
        "body": STRING,
        "count": {"type": "integer"},
        "data": {"type": "object"},
        "done": {"type": "boolean"},
        "list": {"type": "array", "items": ANY},
        "ratio": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "title": STRING,
    },
}
TOOLS = [tool("write_note", NOTE), tool("write", NOTE), tool("files.read-all", NOTE)]


@pytest.fixture(params=CALLERS)
def name(request):
    return request.param


def turn_of(reasoning="", text="", calls=()):
    made = [
        call(f"call{index:05}", name, json.dumps(arguments, ensure_ascii=False))
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "reasoning": reasoning, "content": text, "tool_calls": made}


def prompt_ids(kin, messages, tools, thinking=True):
    effort = "high" if thinking else "none"
    options = {"reasoning_effort": effort} if "enable_thinking" in kin.profile.chat_template else {}
    chat = Chat.model_validate({"messages": messages, "tools": tools, **options})
    return joined(kin.model.chat_parts(chat.conversation(chat.messages), Limits()))


def format_of(kin, tools, thinking=True, constraint=None, required=False, strict=False):
    syntax = kin.model.builder(with_tools=True).replies.syntax
    start = syntax.start_after(kin.render(QUESTION, tools or None, prompt=True, thinking=thinking))
    offered = {f"tools[{i}]": Tool(**t["function"], strict=strict) for i, t in enumerate(tools)}
    use = ToolUse(offered, required, parallel=True) if tools else None
    return AnswerFormat(constraint, use, ChatTurn(syntax, start))


def read(kin, ids, form, cuts=(), finish="stop"):
    """The reasoning, text, calls and finish that a client gets, with outputs cut at these ids."""
    options = OutputOptions(
        format=form, stops=Stops(kin.model.stop_ids), min_tokens=0, echo=False, with_logprobs=False
    )
    stream = OutputStream([Prompt([0], continued=False)], 1, kin.tokenizer, options)
    edges = [0, *sorted(cut % (len(ids) + 1) for cut in cuts), len(ids)]
    for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        stream.feed(0, Output(0, ids[start:end]))
    stream.feed(0, Output(0, finish=finish))
    answer = stream.take()[0].with_late_parts()
    calls = [(each.name, each.arguments) for each in answer.calls]
    return answer.reasoning, answer.text, calls, answer.finish


def message_read(kin, reply, tools=TOOLS, cuts=(), **options):
    reasoning, text, calls, _ = read(
        kin, kin.tokenizer.encode(reply), format_of(kin, tools, **options), cuts
    )
    return reasoning, text, [(name, json.loads(arguments)) for name, arguments in calls]


def same(one, other):
    """Equal, and of the same types: in Python, 1 equals True."""
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


@functools.cache
def markers(name):
    """All markers of the format, other than those at which generating stops."""
    kin = family(name)
    literals = kin.model.builder(with_tools=True).replies.syntax.form.literals()
    found = [m for m in kin.tokenizer.marker_ids if m in literals and m not in kin.ends]
    return [*found, "</parameter>", "</function>", "<think>", "</think>", "</tool_call>"]


def turns(name):
    habits = family(name).habits
    tricky = [*"\"'\\\n\t {}[]<>=:🦩é", "007", "true", "null", "None", "1.50", "\\n", '{"a": 1}']
    # Each marker is followed by a letter, since a closer and then a sign may be the value's end.
    pieces = st.sampled_from(tricky + [f"{marker}x" for marker in markers(name)])
    strings = st.lists(pieces | st.text("abc ,", max_size=4), max_size=5).map("".join)
    numbers = st.integers(-(10**6), 10**6) | st.sampled_from([0.5, -1.25, 1e-07])
    keys = st.sampled_from(["a", "b c", "größe", "x-1"])
    values = st.recursive(
        strings | numbers | st.booleans() | st.none(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=5,
    )
    arguments = st.fixed_dictionaries(
        {},
        optional={
            "body": strings,
            "count": st.integers(-999, 10**15),
            "data": st.dictionaries(keys, values, max_size=3),
            "done": st.booleans(),
            "list": st.lists(values, max_size=3),
            "ratio": numbers | st.none(),
            "title": strings,
        },
    ).map(lambda drawn: dict(sorted(drawn.items())))
    names = st.sampled_from([each["function"]["name"] for each in TOOLS])
    prose = st.lists(st.sampled_from(["So", "a < b", "[1]", "\n\n", " ", "🦩", "<b>", "{x}"]))
    prose = prose.map(lambda words: f"Well {''.join(words)}.")

    @st.composite
    def turn(draw):
        calls = draw(st.lists(st.tuples(names, arguments), max_size=habits.most_calls))
        may_reason = habits.reasons and (calls or not habits.reasons_only_before_calls)
        reasoning = draw(st.just("") | prose) if may_reason else ""
        if not calls:
            return reasoning, draw(prose), calls
        return reasoning, draw(st.just("") | prose) if habits.text_before_calls else "", calls

    return turn()


def test_every_template_that_can_write_calls_is_tested():
    paths = models.test_data("templates").glob("*.jinja")
    assert {path.stem for path in paths if "tool_calls" in path.read_text()} == set(CALLERS)


@settings(max_examples=60)
@given(st.data())
def test_a_turn_that_the_template_writes_is_read_back_at_any_split(name, data):
    kin, message = family(name), data.draw(turns(name))
    reply = kin.reply(QUESTION, turn_of(*message), TOOLS)
    cuts = data.draw(st.lists(st.integers(0, 999)))
    found = message_read(kin, reply, cuts=cuts)
    assert same(found, message), (found, reply)


@settings(max_examples=10)
@given(st.data())
def test_the_prompt_equals_apply_chat_template(name, data):
    kin, messages = family(name), list(QUESTION)
    for _ in range(data.draw(st.integers(0, 2))):
        reasoning, text, calls = data.draw(turns(name))
        turn = turn_of(reasoning, text, calls)
        results = [result(each["id"], "Done.") for each in turn["tool_calls"]]
        messages += [turn, *results] if calls else [turn, user("More.")]
        if calls:
            messages += [turn_of(text="Fine."), user("More.")] * data.draw(st.booleans())
    tools = TOOLS if kin.habits.shows_tools else []
    ids = prompt_ids(kin, messages, tools)
    expected = kin.render(messages, tools or None, prompt=True)
    assert b"".join(map(kin.tokenizer.bytes_of, ids)).decode() == expected
    # The reference takes a marker in a value for a token, and Corral keeps it text.
    if not any(marker in json.dumps(messages, ensure_ascii=False) for marker in markers(name)):
        assert ids == kin.reference.encode(expected, add_special_tokens=False)


def spelt_out(kin, value):
    """The value, with hidden markers escaped so that they are encoded as plain text."""
    if isinstance(value, dict):
        return {key: spelt_out(kin, each) for key, each in value.items()}
    if isinstance(value, list):
        return [spelt_out(kin, each) for each in value]
    return kin.tokenizer.escape_hidden(value) if isinstance(value, str) else value


@functools.cache
def grammars(name):
    return Grammars(family(name).profile, len(family(name).tokenizer))


def matcher(name, form):
    recipe = outline(form.constraint, form.tool_use, form.turn, space_first=False)
    return grammars(name).matcher(Submit([0], 9999, grammar=compile_recipe(recipe).grammar))


@functools.cache
def note_matcher(name, required):
    return matcher(name, format_of(family(name), TOOLS, required=required, strict=True))._state


def admits(state, ids):
    state = state.deep_copy()
    return state.try_consume_tokens(ids) == len(ids) and state.is_accepting()


@settings(max_examples=40)
@given(st.data())
def test_the_grammar_admits_what_the_template_writes(name, data):
    kin, (reasoning, text, calls) = family(name), data.draw(turns(name))
    # Under a grammar a model spells a hidden token in a value, and so does this.
    calls = [(function, spelt_out(kin, arguments)) for function, arguments in calls]
    reply = kin.reply(QUESTION, turn_of(reasoning, text, calls), TOOLS)
    ids = kin.tokenizer.encode(reply)
    assert admits(note_matcher(name, False), ids), reply
    assert admits(note_matcher(name, True), ids) == bool(calls and not text), reply
