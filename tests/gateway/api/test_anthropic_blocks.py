"""Deferred tools, documents, thinking and the other blocks that Anthropic's client can send."""

import typing

import pytest
from anthropic.types import ThinkingConfigParam
from anthropic.types.beta import BetaContentBlockParam
from typing_extensions import is_typeddict

from tests.support import models
from tests.support.dialogues import ANTHROPIC_TOOL, LAMP_CALL, assistant, spell, system, user
from tests.support.families import family
from tests.support.messages import create
from tests.support.scripted import last_prompt

PATH = "/v1/messages"
FIND = {"name": "find_tools", "input_schema": {"type": "object"}}
DEFERRED = [FIND, ANTHROPIC_TOOL | {"defer_loading": True}]
SEARCHED = [user("Hi"), assistant([{"type": "tool_use", "id": "1", "name": "find_tools"}])]
DESCRIPTION = ANTHROPIC_TOOL["description"]


def outcome(*blocks):
    return user([{"type": "tool_result", "tool_use_id": "1", "content": list(blocks)}])


def types_of(union):
    """The values of `type` in one of the client's unions of typed dicts."""
    members = filter(is_typeddict, typing.get_args(union))
    return [typing.get_args(typing.get_type_hints(member)["type"])[0] for member in members]


def test_a_deferred_tool_is_described_where_it_is_referred_to_and_can_be_called(scripted, stream):
    create(scripted, tools=DEFERRED)
    first = last_prompt(scripted)
    assert "set_lamp" not in first
    scripted.engine.will_say(LAMP_CALL)
    history = [*SEARCHED, outcome({"type": "tool_reference", "tool_name": "set_lamp"})]
    message = create(scripted, stream, tools=DEFERRED, messages=history)
    assert (message.content[0].name, message.stop_reason) == ("set_lamp", "tool_use")
    assert last_prompt(scripted).startswith(first) and DESCRIPTION in last_prompt(scripted)
    count = scripted.ok(f"{PATH}/count_tokens", tools=DEFERRED, messages=history)
    assert count["input_tokens"] == message.usage.input_tokens


def test_where_nothing_could_find_a_deferred_tool_it_is_offered_at_once(scripted):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    for tools in (DEFERRED[1:], [search, *DEFERRED]):
        reply = scripted.post(PATH, messages=[user("Hi")], tools=tools)
        assert "tools.defer_loading" in reply.headers["x-corral-ignored"]
        assert DESCRIPTION in last_prompt(scripted)


def test_a_deferred_tool_that_tool_choice_names_is_shown(scripted):
    scripted.engine.will_say(LAMP_CALL)
    create(scripted, tools=DEFERRED, tool_choice={"type": "tool", "name": "set_lamp"})
    assert DESCRIPTION in last_prompt(scripted)


def test_system_messages_add_and_remove_tools(scripted):
    scripted.engine.will_say(LAMP_CALL)
    history = [user("Hi"), addition(ANTHROPIC_TOOL)]
    assert create(scripted, tools=[FIND], messages=history).stop_reason == "tool_use"
    assert DESCRIPTION in last_prompt(scripted)
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "set_lamp"}}
    history.append(system([removal]))
    assert create(scripted, tools=[FIND], messages=history).stop_reason == "end_turn"
    assert "set_lamp is no longer available" in last_prompt(scripted)
    scripted.engine.will_say(spell("hermes", ("find_tools", {})))
    assert create(scripted, tools=[FIND], messages=history).stop_reason == "tool_use"


def addition(tool):
    change = {"type": "tool_definition", "definition": tool}
    return system([{"type": "tool_addition", "tool": change}])


@pytest.mark.parametrize("tools", [[], [FIND], DEFERRED, [ANTHROPIC_TOOL]])
def test_a_tool_can_be_defined_again_and_the_last_definition_holds(scripted, tools):
    scripted.engine.will_say(LAMP_CALL)
    schema = {"type": "object", "properties": {"hue": {"type": "integer"}}, "required": ["hue"]}
    history = [user("Hi"), addition(ANTHROPIC_TOOL | {"input_schema": schema})]
    history.append(addition(ANTHROPIC_TOOL | {"description": "Newer.", "strict": True}))
    assert create(scripted, tools=tools, messages=history).stop_reason == "tool_use"
    assert "Newer." in last_prompt(scripted) and "<tool_call>" in last_prompt(scripted)
    assert "hue" not in scripted.engine.submits[-1].grammar


def test_a_deferred_tool_may_not_share_its_name(scripted):
    error = scripted.refusal(PATH, messages=[user("Hi")], tools=[*DEFERRED, ANTHROPIC_TOOL])
    assert "two functions named" in error["message"]


def test_a_field_of_another_type_of_block_is_named_as_ignored(scripted):
    reply = scripted.post(PATH, messages=[user([{"type": "text", "text": "Hi", "title": "W1"}])])
    assert reply.headers["x-corral-ignored"] == "messages.content.title"


def test_every_other_block_about_tools_is_named_as_ignored(scripted):
    meant = {"tool_use", "tool_result", "tool_addition", "tool_removal"}
    kinds = [kind for kind in types_of(BetaContentBlockParam) if "tool" in kind]
    assert meant < set(kinds)
    blocks = [{"type": kind, "content": {"any": 1}} for kind in kinds if kind not in meant]
    reply = scripted.post(PATH, messages=[user("Hi"), assistant(blocks), user("More.")])
    assert set(reply.headers["x-corral-ignored"].split(", ")) == {
        f"messages.content.{block['type']}" for block in blocks
    }


def test_text_documents_are_shown_with_their_titles(scripted):
    text = {"type": "text", "media_type": "text/plain", "data": "W3"}
    parts = {"type": "content", "content": [{"type": "text", "text": "W4"}]}
    found = {"source": "W6", "title": "W5", "content": [{"type": "text", "text": "W7"}]}
    blocks = [
        {"type": "document", "source": text, "title": "W1", "context": "W2"},
        {"type": "document", "source": parts},
        {"type": "search_result", **found},
    ]
    for history in ([user(blocks)], [*SEARCHED, outcome(*blocks)]):
        create(scripted, messages=history)
        places = [last_prompt(scripted).index(f"W{n}") for n in range(1, 8)]
        assert places == sorted(places)


def test_an_unknown_source_is_refused_and_citations_are_named(scripted):
    pdf = {"type": "document", "source": {"type": "pdf", "data": "JVBE"}}
    error = scripted.refusal(PATH, messages=[user([pdf])])
    assert "messages[0].content[0].source.type" in error["message"]
    cited = {"source": {"type": "text", "data": "a"}, "citations": {"enabled": True}}
    reply = scripted.post(PATH, messages=[user([pdf | cited])])
    assert reply.headers["x-corral-ignored"] == "messages.content.citations"


def test_every_type_of_thinking_is_taken(stack):
    stack.add("qwen", family("qwen3").profile)
    is_off = {}
    for kind in types_of(ThinkingConfigParam):
        create(
            stack, thinking={"type": kind} | ({"budget_tokens": 50} if kind == "enabled" else {})
        )
        is_off[kind] = last_prompt(stack).endswith("</think>\n\n")
    assert is_off == {"enabled": False, "adaptive": False, "disabled": True, "between_tools": True}


def test_omitted_thinking_goes_back_through_its_signature(stack, stream):
    stack.add("qwen", family("qwen3").profile).will_say("<think>\nDark.\n</think>", LAMP_CALL)
    fields = {"thinking": {"type": "adaptive", "display": "omitted"}, "tools": [ANTHROPIC_TOOL]}
    thinking, use = blocks = create(stack, stream, **fields).content
    assert thinking.thinking == ""
    done = user([{"type": "tool_result", "tool_use_id": use.id, "content": "done"}])
    create(stack, messages=[user("Hi"), assistant(blocks), done], **fields)
    assert "<think>\nDark.\n</think>" in last_prompt(stack)


def test_a_reminder_beside_a_result_is_no_new_question(stack):
    stack.add("qwen", family("qwen3").profile)
    turn = assistant([{"type": "thinking", "thinking": "Dark."}, *SEARCHED[1]["content"]])
    for text, keeps_reasoning in (("<system-reminder>W1</system-reminder>\n", True), ("W1", False)):
        beside = user([*outcome()["content"], {"type": "text", "text": text}])
        create(stack, tools=[FIND], messages=[user("Hi"), turn, beside])
        assert "W1" in last_prompt(stack) and ("Dark." in last_prompt(stack)) == keeps_reasoning


@pytest.mark.parametrize(
    ("spare", "reason"), [(1, "model_context_window_exceeded"), (0, "max_tokens")]
)
def test_a_full_context_has_its_own_stop_reason(stack, stream, spare, reason):
    stack.add("smol", models.profile(models.SMOL), context_length=50).will_say(" word" * 99)
    room = 50 - stack.ok(f"{PATH}/count_tokens", messages=[user("Hi")])["input_tokens"]
    message = create(stack, stream, max_tokens=room + spare)
    assert (message.stop_reason, message.usage.output_tokens) == (reason, room)
