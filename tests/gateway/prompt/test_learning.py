"""Formats that no table has: templates of our own making, and what checkpoints declare."""

import json
import re

import pytest

from tests.gateway.output.test_formats import (
    QUESTION,
    TOOLS,
    message_read,
    prompt_ids,
    text_of,
    turn_of,
)
from tests.support import models
from tests.support.dialogues import result
from tests.support.families import Family, family

TEMPLATE = """\
{%- if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}
{%- if m.reasoning_content %}<|ponder|>{{ m.reasoning_content }}<|done|>{% endif %}
{{- m.content }}
{%- for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"""
EACH = "{% for k, v in f.arguments.items() %}"
ARGUMENTS = {"body": 'it\'s "007"\n\\', "count": 7, "data": {"a": [None, "b"]}, "title": "12"}


def writing(call, **profile):
    return Family(TEMPLATE.replace("CALL", call), **profile)


def replies_of(kin):
    return kin.model.builder(with_tools=True).replies


@pytest.mark.parametrize(
    "call",
    [
        "<|use|>{{ f.name }}#{{ call.id }}<|with|>{{ f.arguments | tojson }}",
        '<do>{"input": {{ f.arguments | tojson }}, "tool": "{{ f.name }}"}</do>',
        "<|use|>{ {{- f.name | tojson }}: {{ f.arguments | tojson(indent=2) }} }",
        "<|use|>{{ call.id }}<|with|>{{ f.arguments | tojson }}<|over|>",
        '<run tool="{{ f.name }}" n="{{ loop.index }}">'
        + EACH
        + '<arg key="{{ k }}">{{ v }}</arg>{% endfor %}</run>',
        "<|use|>{{ f.name }}("
        + EACH
        + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %})<|over|>",
    ],
    ids=["id", "name last", "name as key", "name in id", "attributes", "keywords"],
)
def test_a_format_that_is_written_down_nowhere_is_learnt(call):
    kin, message = writing(call), ("Hm.", "Two notes.", [("write", ARGUMENTS), ("write_note", {})])
    turn = turn_of(*message)
    for index, each in enumerate(turn["tool_calls"] * ("f.name" not in call)):
        each["id"] = f"functions.{each['function']['name']}:{index}"
    assert not replies_of(kin).uses_generic_prompt
    assert message_read(kin, kin.reply(QUESTION, turn, TOOLS)) == message


def test_a_list_of_calls_with_no_marker_counts_only_at_the_start():
    keywords = EACH + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %}"
    kin = writing(
        "{{ '[' if loop.first else ', ' }}{{ f.name }}(" + keywords + "){{ ']' * loop.last }}"
    )
    calls = "[write(count=1), write()]"
    assert message_read(kin, calls) == ("", "", [("write", {"count": 1}), ("write", {})])
    assert message_read(kin, f"Not {calls}") == ("", f"Not {calls}", [])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("", "does not write a call"),
        ("<|use|>{{ f.name }}" + EACH + "<{{ k }}>{{ v }}</{{ k }}>{% endfor %}", "not JSON"),
        (
            "<|use|>{{ f.name }}" + EACH + "<a {{ k }}>{{ v | string | indent }}</a>{% endfor %}",
            "not read back whole",
        ),
    ],
)
def test_a_format_that_does_not_read_back_gives_way_to_the_generic_prompt(call, reason):
    kin = writing(call)
    assert reason in replies_of(kin).origin
    assert "You can call these functions" in text_of(kin, prompt_ids(kin, QUESTION, TOOLS))
    reply = '<|ponder|>Hm.<|done|><tool_call>{"name": "write", "arguments": {}}</tool_call>'
    assert message_read(kin, reply) == ("Hm.", "", [("write", {})])


def test_a_template_that_writes_calls_but_no_tools_gets_an_example_with_its_own_tokens():
    kin = family("deepseekv3")
    ids = prompt_ids(kin, QUESTION, TOOLS)
    assert "files.read-all" in text_of(kin, ids) and "<tool_call>" not in text_of(kin, ids)
    assert ids.count(kin.tokenizer.marker_ids["<｜tool▁sep｜>"]) == 1


def test_a_template_that_fails_without_tools_is_still_learnt():
    source = models.template_source("qwen2_5")
    kin = Family("{% for tool in tools %}{% endfor %}" + source)
    assert replies_of(kin).summary == "hermes format, offered by the template"


def test_reasoning_that_only_the_prompt_shows_is_found():
    off = "{% if enable_thinking is false %}<|mull|><|enough|>{% endif %}"
    kin = Family(re.sub("{%- if m.reasoning_content.*\n", "", TEMPLATE) + off)
    assert message_read(kin, "<|mull|>Hm.<|enough|>Yes.", tools=[]) == ("Hm.", "Yes.", [])


def test_the_flag_overrides_the_template():
    kin = Family(models.template_source("qwen3_coder"), tool_format="mistral")
    reply = '[TOOL_CALLS] [{"name": "write", "arguments": {"count": 1}}]'
    assert message_read(kin, reply) == ("", "", [("write", {"count": 1})])


@pytest.mark.parametrize(
    ("field", "call"),
    [
        ({"open": "<go>", "content": "json"}, '<go>{"name": "write", "arguments": {"count": 1}}'),
        (
            {"open_pattern": r"\s*<go (?P<name>\w+)>", "content": "json"},
            '<go write>{"count": 1}',
        ),
        ({"open": ["<go>"], "content": "python-call-list"}, "<go>[write(count=1)]"),
        (
            {
                "open_pattern": r"<go (?P<name>[^>]+)>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<a (?P<key>\w+)>\s*(?P<value>.*?)</a>"},
            },
            "<go write><a count>1</a>",
        ),
    ],
)
def test_a_checkpoints_response_template_comes_first(field, call):
    fields = {
        "thinking": {"open": "<plan>", "close_pattern": r"</plan>\s*"},
        "tool_calls": field | {"close": "</go>", "repeats": True},
    }
    kin = Family(models.template_source("qwen2_5"), response_template={"fields": fields})
    found = message_read(kin, f"<plan>Hm.</plan>Now.{call}</go>")
    assert found == ("Hm.", "Now.", [("write", {"count": 1})])
    assert "response_template" in replies_of(kin).origin


def test_the_profile_has_the_response_template_and_no_stop_inside_a_turn(tmp_path):
    declared = {"start_anchor": "assistant\n", "fields": {"content": {}}}
    reference = writing("").reference
    reference.chat_template = reference.chat_template.replace(
        "m.content }}", "m.content }}<|done|>"
    )
    reference.save_pretrained(tmp_path)
    models.edit_json(tmp_path / "tokenizer_config.json", response_template=declared)
    profile = models.profile(tmp_path)
    assert profile.response_template == declared
    assert list(profile.stop_ids) == [reference.eos_token_id]


def test_harmony_keeps_text_and_reasoning_beside_a_call():
    kin = family("gptoss")
    turn = turn_of("W1", "W2", [("write", {"body": "W3"}), ("write", {"body": "W5"})])
    messages = [*QUESTION, turn, result("call00000", "W4"), result("call00001", "W6")]
    text = text_of(kin, prompt_ids(kin, messages, TOOLS))
    assert re.findall(r"W\d", text) == ["W1", "W2", "W3", "W4", "W5", "W6"]
    assert "<|channel|>final" not in text and json.dumps({"body": "W3"}) in text
