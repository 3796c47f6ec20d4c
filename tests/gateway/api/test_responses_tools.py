"""Namespaces, custom tools and hosted tools in the Responses API."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.gateway.api.responses.items import InputDecoder
from corral.gateway.constraints.probing import accepts
from tests.support.dialogues import RESPONSES_TOOL, spell, user
from tests.support.openai_spec import check, events_of
from tests.support.responses import respond
from tests.support.scripted import last_prompt

PATH = "/v1/responses"
ADD = {"type": "function", "name": "add", "parameters": {"type": "object"}}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files."}
NOTES = {"type": "namespace", "name": "notes", "description": "Kept for a day.", "tools": [ADD]}
TASKS = NOTES | {"name": "tasks", "tools": [ADD, PATCH]}
SEARCH = {"type": "web_search"}
TEXT = '- a "b" \\n\n+ 🦩\t\n'
BOTH_CALLS = spell(
    "hermes", ("notes__add", {"n": 1}), ("patch", {"input": TEXT}), ensure_ascii=False
)


def with_grammar(syntax, definition):
    return PATCH | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}


def test_calls_of_namespaced_and_custom_tools_come_back_as_history(scripted, stream):
    scripted.engine.will_say(BOTH_CALLS)
    tools = [NOTES, PATCH, SEARCH]
    response = respond(scripted, stream, input="Hi", tools=tools)
    added, patched = response.output
    assert (added.namespace, added.name, added.arguments) == ("notes", "add", '{"n": 1}')
    assert (patched.type, patched.name, patched.input) == ("custom_tool_call", "patch", TEXT)
    first = last_prompt(scripted)
    assert "Kept for a day." in first and "Edits files." in first and "web_search" not in first

    outputs = [
        {"type": "function_call_output", "call_id": added.call_id, "output": "Added."},
        {"type": "custom_tool_call_output", "call_id": patched.call_id, "output": "Patched."},
    ]
    references = [{"id": added.id}, {"id": patched.id}]
    for history in (
        {"input": [user("Hi"), added, patched, *outputs]},
        {"input": [user("Hi"), *references, *outputs]},
        {"input": outputs, "previous_response_id": response.id},
    ):
        respond(scripted, stream, tools=tools, **history)
        results = last_prompt(scripted).removeprefix(first + BOTH_CALLS)
        assert results.startswith("<|im_end|>") and "Added." in results and "Patched." in results


def test_every_event_is_in_openais_specification(scripted):
    scripted.engine.will_say("<think>Hm.</think>", BOTH_CALLS)
    tools = [NOTES, with_grammar("regex", "(?s).*"), SEARCH]
    events = events_of(scripted.post(PATH, input="Hi", tools=tools, store=False, stream=True))
    assert "response.custom_tool_call_input.done" in [event["type"] for event in events]
    for event in events:
        check("ResponseStreamEvent", event)


def test_a_hosted_tool_is_left_out_and_named_unless_it_is_demanded(scripted):
    tools = [SEARCH | {"filters": {"allowed_domains": []}}, RESPONSES_TOOL]
    reply = scripted.post(PATH, input="Hi", tools=tools)
    assert reply.headers["x-corral-ignored"] == "tools.web_search"
    count = scripted.ok(f"{PATH}/input_tokens", input="Hi", tools=[RESPONSES_TOOL])
    assert reply.json()["usage"]["input_tokens"] == count["input_tokens"]
    for choice in (SEARCH, {"type": "allowed_tools", "mode": "required", "tools": [SEARCH]}):
        error = scripted.refusal(PATH, input="Hi", tools=tools, tool_choice=choice)
        assert "hosts no tools" in error["message"]
    assert scripted.refusal(PATH, input="Hi", tools=[SEARCH], tool_choice="required")


def test_a_model_may_leave_out_a_namespace_where_that_is_unambiguous(scripted):
    scripted.engine.will_say(spell("hermes", ("add", {})))
    (made,) = respond(scripted, input="Hi", tools=[NOTES]).output
    assert (made.namespace, made.name) == ("notes", "add")
    respond(scripted, input="Hi", tools=[NOTES], tool_choice="required")
    for name in ("add", "notes__add"):
        assert accepts(scripted.engine.submits[-1].grammar, spell("hermes", (name, {})))
    assert respond(scripted, input="Hi", tools=[NOTES, TASKS]).output[0].type == "message"


def test_tool_choice_names_a_tool_in_its_namespace(scripted):
    scripted.engine.will_say(spell("hermes", ("tasks__patch", {"input": "a"})))
    fields = {"input": "Hi", "tools": [NOTES, TASKS]}
    (made,) = respond(scripted, tool_choice={"type": "custom", "name": "patch"}, **fields).output
    assert (made.namespace, made.name, made.input) == ("tasks", "patch", "a")
    error = scripted.refusal(PATH, tool_choice={"type": "function", "name": "add"}, **fields)
    assert "Add its namespace" in error["message"]


def test_a_custom_call_that_is_cut_off_has_the_text_so_far(scripted, stream):
    begun = '<tool_call>\n{"name": "patch", "arguments": {"input": "one\\ntwo'
    scripted.engine.will_say(begun, ' three"}}\n</tool_call>')
    budget = len(scripted.engine.tokenizer.encode(begun))
    response = respond(scripted, stream, input="Hi", tools=[PATCH], max_output_tokens=budget)
    assert (response.status, response.output[0].input) == ("incomplete", "one\ntwo")


def test_a_call_that_the_model_breaks_is_incomplete_but_its_response_is_not(scripted, stream):
    scripted.engine.will_say('<tool_call>\n{"name": "add", "arguments": {"n": 1, ?}}\n</tool_call>')
    response = respond(scripted, stream, input="Hi", tools=[ADD])
    assert (response.status, response.output[0].status) == ("completed", "incomplete")
    assert respond(scripted, stream, input="Hi", tools=[ADD, PATCH]).status == "incomplete"


def test_a_finished_call_never_breaks_its_grammar(scripted):
    scripted.engine.will_say(spell("hermes", ("patch", {"input": "12x"})))
    error = scripted.refusal(PATH, 422, input="Hi", tools=[with_grammar("regex", r"\d+")])
    assert 'does not allow "12x"' in error["message"]


@pytest.mark.parametrize(
    ("tool", "param"),
    [
        (with_grammar("regex", "(a"), "tools[0].format.definition"),
        (with_grammar("lark", "start: missing"), "tools[0].format.definition"),
        (with_grammar("peg", "a"), "tools[0].format.syntax"),
        (PATCH | {"format": {"type": "grammar"}}, "tools[0].format"),
        (NOTES | {"tools": [NOTES]}, "tools[0].tools[0].type"),
        (NOTES | {"tools": [ADD, ADD]}, "tools"),
        (NOTES | {"tools": []}, "tools[0].tools"),
        (NOTES | {"name": "n" * 257}, "tools[0].name"),
    ],
)
def test_a_wrong_tool_is_refused_with_its_place(scripted, tool, param):
    assert scripted.refusal(PATH, input="Hi", tools=[tool])["param"] == param


@given(st.text(), st.booleans(), st.integers(1, 9))
def test_the_input_is_decoded_whole_wherever_it_is_split(text, ensure_ascii, step):
    arguments, decoder = json.dumps({"input": text}, ensure_ascii=ensure_ascii), InputDecoder()
    pieces = [decoder.feed(arguments[at : at + step]) for at in range(0, len(arguments), step)]
    assert "".join(pieces) + decoder.flush() == text
