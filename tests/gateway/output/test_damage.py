"""A call with a damaged marker is the one that was meant, or is broken."""

import json
import random
import re

import pytest

from tests.gateway.output.test_formats import (
    NOTE,
    QUESTION,
    TOOLS,
    format_of,
    read,
    turn_of,
    written,
)
from tests.support.dialogues import object_of, tool
from tests.support.families import CALLERS, KINDS, family

UNIT = re.compile(r"""<[^<>\n]+>|\[/?[A-Z_]{4,}\]|```|[{}\[\](),:="']""")
VALUES = {
    "body": ["Ab", "two\nlines"],
    "count": [3],
    "data": [{"a": "Cd", "b": ["Ef", "Gh"]}, {"a": {"b": 1}}],
    "done": [True],
    "list": [["Ij", 4, "Kl"], [{"a": 5}, {"b": "Mn"}]],
    "title": ["Op qr", "-x y."],
}


def some_calls(chance, most):
    calls = []
    for name in ["write_note", "write"][: chance.randint(1, min(most, 2))]:
        keys = sorted(chance.sample(list(VALUES), chance.randint(1, 4)))
        calls.append((name, {key: chance.choice(VALUES[key]) for key in keys}))
    return calls


def damaged(reply, chance):
    """Yield the reply with each marker or delimiter lost, doubled, replaced and swapped."""
    units = list(UNIT.finditer(reply))
    for unit, following in zip(units, [*units[1:], None], strict=True):
        before, after = reply[: unit.start()], reply[unit.end() :]
        yield before + after
        yield before + 2 * unit[0] + after
        # One that names another parameter or function would make another call that is whole.
        alike = [each[0] for each in units if (len(each[0]) > 3) == (len(unit[0]) > 3)]
        yield before + chance.choice([each for each in alike if "=" not in each[1:]]) + after
        if len(unit[0]) > 3:
            yield before.removesuffix("\n") + after
            yield f"{before}{unit[0]}\n{unit[0]}{after}"
        gap = following and reply[unit.end() : following.start()]
        if following and not gap.strip():
            yield before + following[0] + gap + unit[0] + reply[following.end() :]


def whole_calls(kin, reply, cuts=(), tools=TOOLS):
    """Return the calls that a client could run, and the finish."""
    _, _, calls, finish = read(kin, kin.tokenizer.encode(reply), format_of(kin, tools), cuts)
    whole = []
    for name, arguments in calls:
        try:
            whole.append((name, json.loads(arguments)))
        except ValueError:
            assert finish == "length"
    return whole, finish


# They list no strings, so that any name could be that of a parameter which is missing.
OPEN = {key: NOTE["properties"][key] for key in ("count", "data", "done", "list")}
OPEN_TOOLS = [
    tool("write_note", {"properties": OPEN, "additionalProperties": {"type": "string"}}),
    tool("write", {"properties": OPEN, "patternProperties": {"": {"type": "string"}}}),
]


@pytest.mark.parametrize("name", CALLERS)
@pytest.mark.parametrize("tools", [TOOLS, OPEN_TOOLS], ids=["listed", "open"])
def test_no_damage_to_a_marker_gives_a_call_that_was_not_meant(name, tools):
    kin, chance, wrong = family(name), random.Random(f"{name} {len(tools)}"), []
    for _ in range(3):
        calls = some_calls(chance, kin.habits.most_calls)
        for reply in damaged(kin.reply(QUESTION, turn_of(calls=calls), tools), chance):
            found, _ = whole_calls(kin, reply, [chance.randrange(999)], tools)
            wrong += [(reply, each) for each in found if each not in calls]
    assert wrong == []


def test_an_argument_never_swallows_the_next(stack, stream):
    kin = family("qwen3_coder")
    reply = written(kin, {"body": "a", "title": "b"}).replace("</parameter>\n", "", 1)
    stack.add("m", kin.profile).will_say(reply)
    assert stack.say(model="m", tools=TOOLS, stream=stream)[1] == "length"


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    "content",
    [
        '<function name="f">\n<parameter name="x">\n1\n</parameter>\n</function>\n',
        "Close it with </parameter>, </arg_value> or </tool_call> here.",
        "a\n</parameter>\nb",
        "print('path', 2)\nd = {'path': 1, \"mode\": [2]}\n",
        "<html><title>mode</title></html>",
        "It's Ann's, isn't it?",
    ],
)
def test_a_file_that_holds_markers_is_no_damage(name, content):
    kin, arguments = family(name), {"content": content, "path": "a.txt"}
    tools = [tool("save", object_of(content={"type": "string"}, path={"type": "string"}))]
    found = whole_calls(kin, written(kin, arguments, tools), tools=tools)
    assert found == ([("save", arguments)], "tool_calls")


@pytest.mark.parametrize("name", KINDS)
def test_keys_with_signs_are_no_damage(name):
    keys = ["/api/users", ".", "*.py", "-v", "localhost:8080", "10:30", "+1", "😀", "page[size]"]
    arguments = {"data": dict.fromkeys([*keys, "Price (USD)", "a=b", ">="], "x")}
    arguments |= dict.fromkeys(["-v", "/p"], "y")
    found = whole_calls(family(name), written(family(name), arguments))
    assert found == ([("write_note", arguments)], "tool_calls")


def test_a_string_that_its_format_cannot_carry_breaks_the_call():
    kin = family("lfm2_5")
    assert whole_calls(kin, written(kin, {"body": "open('a', mode='w')"})) == ([], "length")


COUNT = "<parameter=count>\n1\n</parameter>"
CALL = f"<tool_call>\n<function=write>\n{COUNT}\n</function>\n</tool_call>"
DRAFT = CALL.replace("1", "2")


@pytest.mark.parametrize(
    ("reply", "reasoning", "text", "calls"),
    [
        (f"Hm.\n\n{CALL}\n", "Hm.", "", 1),
        (f"Hm.\n\n{CALL}\n{CALL}\n</think>\n\n", "Hm.", "", 2),
        (f"Hm.\n{CALL}\nNo.\n</think>", f"Hm.\n{CALL}\nNo.", "", 0),
        (f"{DRAFT}\n{CALL[:50]}", f"{DRAFT}\n{CALL[:50]}", "", 0),
        (f"{DRAFT} No.\n{CALL}", f"{DRAFT} No.", "", 1),
        (f"{DRAFT} Or {CALL} No.", f"{DRAFT} Or {CALL} No.", "", 0),
        (f"Hm.\n{DRAFT}\n</think>\n\nNo.", f"Hm.\n{DRAFT}", "No.", 0),
        (f"Hm.\n{DRAFT}\n</think>\n\n{CALL}", f"Hm.\n{DRAFT}", "", 1),
        (f"Hm.\n{CALL[:50]}", f"Hm.\n{CALL[:50]}", "", 0),
    ],
)
def test_a_call_in_the_reasoning_counts_if_the_turn_has_nothing_else(reply, reasoning, text, calls):
    kin = family("qwen3_5")
    ids, form = kin.tokenizer.encode(reply), format_of(kin, TOOLS)
    finish = "tool_calls" if calls else "stop"
    for cuts in ((), range(len(ids))):
        found = read(kin, ids, form, cuts)
        assert found == (reasoning, text, [("write", '{"count": 1}')] * calls, finish)


def test_a_call_in_reasoning_that_was_cut_does_not_count():
    kin = family("qwen3_5")
    found = read(kin, kin.tokenizer.encode(CALL), format_of(kin, TOOLS), finish="length")
    assert found == (CALL, "", [], "length")
