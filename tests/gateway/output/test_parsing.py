"""Reasoning and tool calls in a stream of text."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.model.replies.builtin import THINK, TOOL_FORMATS
from corral.model.replies.formats import ReplyFormat
from corral.model.replies.parser import Expectation, ReplyParser, Syntax
from tests.support import models
from tests.support.dialogues import TOOL, spell, user

ON, OFF = ("set_lamp", {"on": True}), ("set_lamp", {"on": False})
TWO_CALLS = spell("hermes", ON, OFF)


@functools.cache
def syntax(form):
    replies = ReplyFormat(reasoning=THINK, thinks=False, calls=TOOL_FORMATS[form])
    return Syntax(replies, models.tokenizer_of(models.SMOL), stop_ids=())


def parse(pieces, form="hermes", **expected):
    parser = ReplyParser(syntax(form), Expectation(**expected))
    found = {"reasoning": "", "text": "", "calls": []}
    for piece in [*(each for p in pieces for each in parser.feed(p)), *parser.end(cut=False)]:
        kind, text = piece.kind, piece.text
        if kind == "call":
            found["calls"].append([text, ""])
        elif kind == "arguments":
            found["calls"][-1][1] += text
        else:
            found[kind] += text
    return found


def parse_calls(pieces, form="hermes", after_text=True):
    found = parse(
        pieces, form, may_reason=False, is_constrained=not after_text, tools={"set_lamp": None}
    )
    return found["text"], [(name, json.loads(arguments)) for name, arguments in found["calls"]]


def parse_reasoning(pieces, opened=False):
    found = parse(pieces, start="reasoning" if opened else "turn")
    return found["reasoning"], found["text"]


def splits(text):
    return [list(text), *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        ("hermes", TWO_CALLS, "", [ON, OFF]),
        ("hermes", f"At once.\n\n{spell('hermes', ON)}\n", "At once.", [ON]),
        (
            "hermes",
            spell("hermes", ("set_lamp", {"a": "</tool_call> }"})),
            "",
            [("set_lamp", {"a": "</tool_call> }"})],
        ),
        ("hermes", spell("hermes", ("set_lamp", '{"on": true}')), "", [ON]),
        ("hermes", '<tool_call>{"arguments": {"on": true}, "name": "set_lamp"}', "", [ON]),
        ("hermes", '<tool_call>{"name": "set_lamp"}</tool_call>Done.', "Done.", [("set_lamp", {})]),
        (
            "hermes",
            '<tool_call>{"name": "set_lamp", "arguments": '
            '{"a": "1\n\t2 \\d \\ud83d \\ud83e\\udda9",}}',
            "",
            [("set_lamp", {"a": "1\n\t2 \\d \\ud83d 🦩"})],
        ),
        (
            "hermes",
            "<tool_call>{'name': 'set_lamp', 'arguments': "
            "{'on': True, 'a': ['it\\'s \"so\"', None]}}",
            "",
            [("set_lamp", {"on": True, "a": ['it\'s "so"', None]})],
        ),
        ("hermes", f"{TWO_CALLS}\n"[:-5], "", [ON, OFF]),
        (
            "hermes",
            "<tool_call>{broken}</tool_call>" + spell("hermes", ON),
            "<tool_call>{broken}</tool_call>",
            [ON],
        ),
        ("mistral", spell("mistral", ON, OFF), "", [ON, OFF]),
        (
            "mistral",
            '[TOOL_CALLS] [{"name": "set_lamp", "arguments": {"on": true}, "id": "abc"}]',
            "",
            [ON],
        ),
        ("llama-3", spell("llama-3", ON), "", [ON]),
        (
            "llama-3",
            "; ".join(spell("llama-3", call) for call in (ON, OFF)),
            "",
            [ON, OFF],
        ),
    ],
)
def test_calls_are_found_at_any_split(form, text, content, calls):
    for pieces in splits(text):
        assert parse_calls(pieces, form) == (content, calls), pieces


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", "Compare a <tool_"),
        ("hermes", "Write <tool_call> to call. \n"),
        ("hermes", TWO_CALLS[:40]),
        ("hermes", spell("hermes", ("unknown", {}))),
        ("hermes", spell("hermes", ("set_lamp", [1]))),
        ("hermes", '<tool_call>{"name": "set_lamp", "arguments": {"on": NaN}}'),
        ("mistral", "[TOOL_CALLS][]"),
        ("llama-3", ' {"name": "Ann", "age": 3} is JSON'),
        ("llama-3", 'Say {"name": "set_lamp", "parameters": {}}'),
    ],
)
def test_what_only_looks_like_a_call_is_delivered_whole(form, text):
    for pieces in splits(text):
        assert parse_calls(pieces, form) == (text, []), pieces


def test_a_call_inside_a_constrained_answer_is_data():
    assert parse_calls([f'"{TWO_CALLS}"'], after_text=False) == (f'"{TWO_CALLS}"', [])


FRAGMENTS = [
    *(
        "<tool_call>",
        "</tool_call>",
        "[TOOL_CALLS]",
        "<think>",
        "</think>",
        "<",
        "[",
        "]",
        "{",
        "}",
        ";",
        " ",
        "\n",
        "a",
    ),
    '{"name": "set_lamp", "arguments": {}}',
]


@settings(max_examples=1500)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join),
    st.sampled_from(list(TOOL_FORMATS)),
    st.booleans(),
)
def test_any_text_parses_the_same_whole_and_by_the_character(text, form, flag):
    content, calls = parse_calls([text], form, flag)
    assert parse_calls(list(text), form, flag) == (content, calls)
    assert calls or content == text
    assert parse_reasoning(list(text), flag) == parse_reasoning([text], flag)


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("<think>\nhm\n</think>\n\n Yes", False, ("hm", " Yes")),
        ("hm\n</think>\n\nYes", True, ("hm", "Yes")),
        ("<think>cut </thi", False, ("cut </thi", "")),
        ("Use <think>hm</think>", False, ("", "Use <think>hm</think>")),
        ("\n<thi", False, ("", "\n<thi")),
    ],
)
def test_reasoning_is_split_off_at_any_split(text, opened, expected):
    for pieces in splits(text):
        assert parse_reasoning(pieces, opened) == expected


def test_streamed_calls_have_their_own_indexes_and_ids_and_equal_the_unstreamed(scripted):
    for cut in range(0, len(TWO_CALLS)):
        scripted.engine.will_say(TWO_CALLS[:cut], TWO_CALLS[cut:])
        with scripted.client.chat.completions.stream(
            model="smol",
            messages=[user("Hi")],
            tools=[TOOL | {"function": TOOL["function"] | {"strict": True}}],
        ) as stream:
            streamed = stream.get_final_completion().choices[0]
        calls = streamed.message.tool_calls
        assert [(call.index, call.function.arguments) for call in calls] == [
            (0, '{"on": true}'),
            (1, '{"on": false}'),
        ]
        assert (len({call.id for call in calls}), streamed.finish_reason) == (2, "tool_calls")
    whole = scripted.chat(tools=[TOOL]).choices[0]
    assert [call.function.arguments for call in whole.message.tool_calls] == [
        call.function.arguments for call in calls
    ]
    assert (whole.message.content, whole.finish_reason) == (None, "tool_calls")


def test_an_unfinished_call_is_content(scripted, stream):
    scripted.engine.will_say("Compare a <tool_")
    assert scripted.say(tools=[TOOL], stream=stream) == ("Compare a <tool_", "stop")
    scripted.engine.will_say(TWO_CALLS)
    assert scripted.say(tools=[TOOL], stream=stream, stop="true") == (
        TWO_CALLS.partition("true")[0],
        "stop",
    )
    assert scripted.say(tools=[TOOL], stream=stream, tool_choice="none") == (TWO_CALLS, "stop")


@pytest.mark.parametrize(
    ("template", "form"),
    [
        ("qwen2_5", "hermes"),
        ("granite4", "hermes"),
        ("llama3_1", "llama-3"),
        ("mistral_nemo", "mistral"),
        ("smollm2", "hermes"),
    ],
)
def test_the_format_is_found_from_the_template_and_a_call_can_be_sent_back(stack, template, form):
    engine = stack.add(
        "m", models.profile(models.SMOL, str(models.test_data(f"templates/{template}.jinja")))
    )
    engine.will_say(spell(form, ON))
    message = stack.chat(tools=[TOOL]).choices[0].message
    answer = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "done"}
    assert (
        stack.chat([user("Hi"), message.model_dump(), answer], tools=[TOOL])
        .choices[0]
        .finish_reason
        == "tool_calls"
    )


def test_reasoning_goes_to_its_own_field_also_when_the_template_opens_the_tag(stack, stream):
    engine = stack.add(
        "m", models.profile(models.SMOL, str(models.test_data("templates/deepseekv3.jinja")))
    )
    engine.will_say("Let me see.\n</think>\n\nYes")
    reply = stack.chat(stream=stream)
    parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    assert "".join(getattr(part, "reasoning_content", "") for part in parts) == "Let me see."
    assert "".join(part.content or "" for part in parts) == "Yes"
