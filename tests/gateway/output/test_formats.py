"""Every template's own way to write reasoning and calls is learnt, read back and enforced."""

import functools
import json
import random
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.gateway.api.native.counting import Chat
from corral.gateway.constraints.calls import ToolUse
from corral.gateway.constraints.compiler import compile_recipe
from corral.gateway.constraints.outline import ChatTurn, outline
from corral.gateway.constraints.parts import Choice
from corral.gateway.output.options import AnswerFormat, OutputOptions, Stops
from corral.gateway.output.stream import OutputStream
from corral.gateway.prompt.conversation import Tool
from corral.gateway.prompt.encoding import Prompt
from corral.model.replies.parser import Expectation, ReplyParser
from corral.model.tokenizer import joined
from corral.protocol.wire import Output, Submit
from corral.settings import Limits
from tests.support import models
from tests.support.dialogues import call, object_of, result, tool, user
from tests.support.families import CALLERS, KINDS, family, grammars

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


def text_of(kin, ids):
    return b"".join(map(kin.tokenizer.bytes_of, ids)).decode()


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


def is_broken_by_its_own_markers(kin, reply, calls):
    """Whether the reply is reported as broken, and has a string that a slip could have made.

    Only a format without escapes has such strings, and they hold what stands around a value.
    """
    parameters = kin.model.builder(with_tools=True).replies.syntax.form.calls[0].parameters
    if not (parameters and parameters.string):
        return False
    around = re.findall(r"<[^<>]+>|'", parameters.string.opener + parameters.string.closer)
    written = json.dumps(calls, ensure_ascii=False).replace('\\"', '"')
    holds_marker = any(each in written for each in [*around, "<arg_key>"])
    ends_in_marker = re.search(r'</(function|tool_call|｜DSML｜\w+)>(\\n)*"', written)
    finish = read(kin, kin.tokenizer.encode(reply), format_of(kin, TOOLS))[3]
    return finish == "length" and bool(holds_marker or ends_in_marker)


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
    if not is_broken_by_its_own_markers(kin, reply, message[2]):
        found = message_read(kin, reply, cuts=cuts)
        assert same(found, message), (found, reply)


@settings(max_examples=10)
@given(st.data())
def test_the_prompt_equals_apply_chat_template(name, data):
    kin, messages = family(name), list(QUESTION)
    for _ in range(data.draw(st.integers(0, 2))):
        reasoning, text, calls = data.draw(turns(name))
        # This template drops the text beside any call but the first, and Corral drops nothing.
        loses_text = name == "deepseekv3" and calls and messages != QUESTION
        turn = turn_of(reasoning, "" if loses_text else text, calls)
        results = [result(each["id"], "Done.") for each in turn["tool_calls"]]
        messages += [turn, *results] if calls else [turn, user("More.")]
        if calls:
            messages += [turn_of(text="Fine."), user("More.")] * data.draw(st.booleans())
    tools = TOOLS if kin.habits.shows_tools else []
    ids = prompt_ids(kin, messages, tools)
    expected = kin.render(messages, tools or None, prompt=True)
    assert text_of(kin, ids) == expected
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


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def written(kin, arguments, tools=TOOLS):
    return kin.reply(QUESTION, turn_of(calls=[(tools[0]["function"]["name"], arguments)]), tools)


def test_a_string_that_holds_markers_is_never_read_as_another(kind):
    kin = family(kind)
    closing = written(kin, {"body": "Zq7"}).partition("Zq7")[2]
    for held in [*markers(kind), closing, closing.strip(), " ", "\n", "')", "', '", '"}']:
        for body in (held, f"{held} and {held}{held}", f"a\n{held}\nb"):
            for arguments in ({"body": body}, {"body": body, "title": "007"}):
                reply = written(kin, spelt_out(kin, arguments))
                if not is_broken_by_its_own_markers(kin, reply, arguments):
                    assert message_read(kin, reply)[2] == [("write_note", arguments)], reply


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "007", "007"),
        (STRING, '{"a": 1}', '{"a": 1}'),
        (STRING, '"quoted"', '"quoted"'),
        (STRING, "\n  two lines \n", "\n  two lines \n"),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "-0.5", -0.5),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [STRING, {"type": "integer"}]}, "1.5", "1.5"),
        ({"anyOf": [STRING, {"type": "array"}]}, "[draft] one", "[draft] one"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", 3]}, "1", "1"),
        ({"anyOf": [{"enum": ["None", "Low"]}, {"type": "null"}]}, "None", "None"),
        (ANY, '"quoted"', '"quoted"'),
        (ANY, "12", 12),
        (ANY, "007", "007"),
        (ANY, '{"a": true}', {"a": True}),
    ],
)
def test_a_value_without_a_type_takes_it_from_the_schema(schema, text, value):
    tools = [tool("f", object_of(a=schema) | {"$defs": {"code": {"enum": ["12"]}}})]
    for kin in map(family, ("qwen3_5", "glm4_5")):
        assert same(
            message_read(kin, written(kin, {"a": text}, tools), tools)[2], [("f", {"a": value})]
        )


def test_a_key_that_is_not_listed_has_the_type_of_the_patterns():
    kin, tools = family("qwen3_5"), [tool("f", {"patternProperties": {"^s_": STRING}})]
    assert message_read(kin, written(kin, {"s_1": "12"}, tools), tools)[2] == [("f", {"s_1": "12"})]


def test_a_reply_that_is_cut_anywhere_is_a_start_of_the_whole_one(kind):
    kin = family(kind)
    arguments = {"body": "One\n'two' 🦩", "count": 12, "list": ["a", {"b": None}]}
    ids = kin.tokenizer.encode(written(kin, arguments))
    form = format_of(kin, TOOLS)
    ((_, whole),) = read(kin, ids, form)[2]
    begun = []
    for end in range(1, len(ids)):
        _, text, calls, finish = read(kin, ids[:end], form, finish="length")
        assert finish == "length" and not (text and calls), (text, calls)
        begun += [given for _, given in calls]
        # A model that ends its turn in the middle has not made a call either.
        _, _, calls, finish = read(kin, ids[:end], form)
        assert (finish == "tool_calls") == (calls == [("write_note", whole)]), calls
    assert len(set(begun)) > 10 and all(given.startswith('{"body": "') for given in begun)


def test_a_string_streams_with_no_more_delay_than_a_token(kind):
    kin = family(kind)
    form, reply = format_of(kin, TOOLS), written(kin, {"body": "one two"})
    parser = ReplyParser(form.turn.syntax, Expectation(tools={"write_note": NOTE}))
    start = reply.partition(" two")[0].rpartition("</think>")[2].rpartition("THINKING|>")[2]
    pieces = parser.feed(form.turn.syntax.symbols.encode(start))
    assert "".join(piece.text for piece in pieces if piece.kind == "arguments") == '{"body": "one'


def test_a_marker_that_is_spelt_in_plain_tokens_is_text():
    for kin in map(family, ("gemma4", "gptoss", "kimi_k2", "lfm2_5")):
        quoted = f"Write {written(kin, {'body': 'x'})} to call."
        reply = kin.reply(QUESTION, turn_of(text="Zq7"), TOOLS)
        reply = reply.replace("Zq7", kin.tokenizer.escape_hidden(quoted))
        assert message_read(kin, reply) == ("", quoted, [])


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALLED = [("write", {"count": 1})]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (f"{ANALYSIS}<|channel|>final<|message|>Hello!", ("Hm.", "Hello!", [])),
        (
            f"{ANALYSIS}<|channel|>commentary to=functions.write <|constrain|>json<|message|>"
            '{"count": 1}',
            ("Hm.", "", CALLED),
        ),
        (
            f"{ANALYSIS}<|channel|>commentary<|message|>First this.<|end|><|start|>assistant"
            '<|channel|>analysis to=functions.write code<|message|>{"count": 1}',
            ("Hm.", "First this.", CALLED),
        ),
    ],
)
def test_harmony_is_read_and_admitted_as_the_model_writes_it(reply, message):
    kin = family("gptoss")
    assert message_read(kin, reply) == message
    assert admits(note_matcher("gptoss", False), kin.tokenizer.encode(reply))


@pytest.mark.parametrize("thinking", [True, False])
def test_a_constraint_applies_to_the_text_alone(kind, thinking):
    kin = family(kind)
    form = format_of(kin, [], thinking, constraint=Choice("c", ["Yes", "No"]))
    state = matcher(kind, form)._state
    reasons = thinking and kin.habits.reasons and not kin.habits.reasons_only_before_calls
    for text in ("Yes", "Maybe"):
        turn = turn_of("Maybe." * reasons, text)
        ids = kin.tokenizer.encode(kin.reply(QUESTION, turn, None, thinking=thinking))
        assert admits(state, ids) == (text == "Yes")
        assert read(kin, ids, form)[:2] == (turn["reasoning"], text)


EVENT = {
    "type": "object",
    "properties": {
        "at": {"type": "string", "format": "date"},
        "code": {"type": "string", "pattern": "^(?!00)[0-9]{3}$"},
        "guests": {"type": "array", "items": {"$ref": "#/$defs/guest"}, "maxItems": 2},
        "kind": {"enum": ["it's on", "off", None]},
        "note": {"type": "string", "minLength": 2, "maxLength": 5},
        "seats": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["code", "seats"],
    "$defs": {"guest": object_of(adult={"type": "boolean"}, name={"enum": ["Ann", "Bo"]})},
}
VALID = {
    "at": "2024-02-29",
    "code": "012",
    "guests": [{"adult": True, "name": "Ann"}],
    "kind": "it's on",
    "note": "a b",
    "seats": 9,
}
WRONG = [
    *({"at": "2023-02-29"}, {"code": "007"}, {"code": "12"}, {"kind": "on"}, {"note": "a"}),
    *({"note": "a b c d"}, {"seats": 10}, {"seats": "many"}, {"guests": [{"name": "Ann"}]}),
    *({"guests": [{"adult": 1, "name": "Ann"}]}, {"guests": VALID["guests"] * 3}, {"zone": 1}),
]


def test_the_grammar_holds_arguments_to_their_schema(kind):
    kin, tools = family(kind), [tool("plan", EVENT)]
    state = matcher(kind, format_of(kin, tools, required=True))._state

    def is_admitted(arguments):
        return admits(state, kin.tokenizer.encode(written(kin, arguments, tools)))

    assert is_admitted(VALID) and is_admitted({"code": "123", "kind": None, "seats": 1})
    assert not is_admitted({"code": "123"}) and not is_admitted({})
    assert [change for change in WRONG if is_admitted(VALID | change)] == []


def test_whatever_the_grammar_lets_a_model_write_is_read_as_a_valid_call(kind):
    kin, tools = family(kind), [tool("plan", EVENT)]
    form = format_of(kin, tools, thinking=False, required=True)
    form = replace(form, turn=ChatTurn(form.turn.syntax, "answer"))
    start = matcher(kind, form)._state
    for seed in range(5):
        chance, state, ids = random.Random(seed), start.deep_copy(), []
        while not state.is_accepting():
            allowed = np.flatnonzero(np.frombuffer(state.compute_logit_bias(), np.uint8))
            ids += state.compute_ff_tokens() or [int(chance.choice(allowed))]
            state = start.deep_copy()
            assert state.consume_tokens(ids) and len(ids) < 1000
        _, text, calls, finish = read(kin, ids, form)
        assert (text, finish) == ("", "tool_calls")
        for _, arguments in calls:
            jsonschema.validate(json.loads(arguments), EVENT)


def test_the_next_prompt_extends_the_last_one_and_its_answer(kind):
    kin = family(kind)
    turn = turn_of("Hm." * kin.habits.reasons, calls=[("write", {"body": "a\nb", "count": 1})])
    before = text_of(kin, prompt_ids(kin, QUESTION, TOOLS))
    after = prompt_ids(kin, [*QUESTION, turn, result("call00000", "Done.")], TOOLS)
    if kind == "deepseekv3":  # It opens the reasoning in a prompt, and leaves it out of history.
        before = before.removesuffix("<think>\n")
    else:
        before += kin.reply(QUESTION, turn, TOOLS)
    assert text_of(kin, after).startswith(before)


def token_by_token(kin, reply, finish="stop", **options):
    ids = kin.tokenizer.encode(reply)
    return read(kin, ids, format_of(kin, TOOLS, **options), range(len(ids)), finish)


def test_text_after_a_call_is_kept_and_the_call_counts(kind):
    kin = family(kind)
    opener = kin.model.builder(with_tools=True).replies.syntax.form.texts[0].opener
    found = token_by_token(kin, f"{written(kin, {'count': 1})}\n\n{opener}This will do; yes.")
    assert found[1:] == ("This will do; yes.", [("write_note", '{"count": 1}')], "tool_calls")


WRITE = "<function=write>\n<parameter=body>\na\n"


@pytest.mark.parametrize(
    ("name", "reply", "arguments"),
    [
        ("qwen3_coder", f"<tool_call>\n{WRITE}</function>\n</tool_call>", [{"body": "a"}]),
        (
            "qwen3_coder",
            "<tool_call>\n" + f"{WRITE}</parameter>\n</function>\n" * 2 + "</tool_call>",
            [{"body": "a"}] * 2,
        ),
        (
            "lfm2_5",
            '<|tool_call_start|>[write(body = "a\\n",count = 3,)]',
            [{"body": "a\n", "count": 3}],
        ),
        (
            "qwen2_5",
            '<tool_call>{"name": "write", "arguments": {"body": "a "b" c:\\x41"}}</tool_call>',
            [{"body": 'a "b" c:\\x41'}],
        ),
        ("gptoss", "<|channel|>commentary to=write <|constrain|>JSON<|message|>{}", [{}]),
        ("gptoss", "to=functions.write<|channel|>commentary code<|message|>{}", [{}]),
    ],
)
def test_a_call_that_is_nearly_right_is_read(name, reply, arguments):
    _, text, calls, finish = token_by_token(family(name), reply)
    assert (text, [json.loads(each) for _, each in calls], finish) == ("", arguments, "tool_calls")


def test_no_part_of_a_header_is_ever_text():
    kin = family("gptoss")
    ids = kin.tokenizer.encode(f"{ANALYSIS}<|channel|>final <|constrain|>JSON<|message|>Hello!")
    for end in range(1, len(ids) + 1):
        reasoning, text, _, _ = read(kin, ids[:end], format_of(kin, TOOLS), finish="length")
        assert "Hm.".startswith(reasoning) and "Hello!".startswith(text)
    assert text == "Hello!"


@pytest.mark.parametrize("strict", [False, True])
def test_keys_may_hold_brackets_and_colons(kind, strict):
    arguments = {"dc:title": "x", "meta": {"og:size": 1, "og:type": "y"}, "page[size]": 1}
    schema = object_of(**{"dc:title": STRING, "meta": ANY, "page[size]": {"type": "integer"}})
    kin, tools = family(kind), [tool("f", schema)]
    assert message_read(kin, written(kin, arguments, tools), tools)[2] == [("f", arguments)]
    form = format_of(kin, tools, strict=strict)
    form = replace(form, tool_use=replace(form.tool_use, parallel=False))
    reply = written(kin, arguments | {"meta": 1}, tools)
    assert admits(matcher(kind, form)._state, kin.tokenizer.encode(reply))
