"""The Messages API, through Anthropic's client, with a scripted engine."""

import anthropic
import pytest

from corral.settings import GatewaySettings
from tests.support import models
from tests.support.dialogues import (
    ANTHROPIC_TOOL,
    LAMP_CALL,
    TOOL,
    assistant,
    call,
    calling,
    result,
    system,
    user,
)
from tests.support.messages import create
from tests.support.openai_spec import events_of
from tests.support.scripted import Stack


def test_thinking_text_and_tool_use_come_as_blocks_and_go_back_in(scripted, stream):
    scripted.engine.will_say("<think>It is dark.</think>", "One 🦩", LAMP_CALL)
    message = create(scripted, stream, tools=[ANTHROPIC_TOOL])
    thinking, text, use = message.content
    assert (thinking.thinking, text.text) == ("It is dark.", "One 🦩")
    assert (use.name, use.input, message.stop_reason) == ("set_lamp", {"on": True}, "tool_use")
    assert message.usage.input_tokens == len(scripted.engine.submits[-1].prompt_ids)
    assert message.usage.output_tokens == len(scripted.engine.script) + 1

    outcome = {"type": "tool_result", "tool_use_id": use.id, "content": "done"}
    history = [user("Hi"), assistant(message.content), user([outcome])]
    create(scripted, stream, tools=[ANTHROPIC_TOOL], messages=history, system="Be brief.")
    turn = calling(call(use.id, "set_lamp", '{"on": true}'), content="One 🦩")
    same = [system("Be brief."), user("Hi"), turn, result(use.id, "done")]
    expected = scripted.ok("/tokenize", messages=same, tools=[TOOL])["tokens"]
    assert scripted.engine.submits[-1].prompt_ids == expected


@pytest.mark.parametrize(
    ("says", "fields", "ending"),
    [
        ("green pepper soup", {}, ("green pepper soup", "end_turn", None)),
        ("", {}, ("", "end_turn", None)),
        ("green pepper soup", {"max_tokens": 1}, ("green", "max_tokens", None)),
        (
            "green pepper soup",
            {"stop_sequences": ["per so"]},
            ("green pep", "stop_sequence", "per so"),
        ),
    ],
)
def test_stop_reasons(scripted, stream, says, fields, ending):
    scripted.engine.will_say(says)
    message = create(scripted, stream, **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending


def test_a_billing_line_and_redacted_thinking_are_named_and_left_out(scripted):
    texts = ("x-anthropic-billing-header: cch=1a2b;", "Be brief.")
    said = [{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Hello"}]
    reply = scripted.post(
        "/v1/messages",
        system=[{"type": "text", "text": text} for text in texts],
        messages=[user("Hi"), assistant(said), user("More.")],
    )
    assert reply.headers["x-corral-ignored"] == (
        "messages.content.data, system.x-anthropic-billing-header"
    )
    same = [system("Be brief."), user("Hi"), assistant("Hello"), user("More.")]
    assert (
        scripted.engine.submits[-1].prompt_ids == scripted.ok("/tokenize", messages=same)["tokens"]
    )


def test_results_follow_the_calls_of_several_messages_in_a_row(scripted):
    uses = [assistant([{"type": "tool_use", "id": n, "name": "set_lamp"}]) for n in "ab"]
    outcomes = [{"type": "tool_result", "tool_use_id": n, "content": f"got {n}"} for n in "ba"]
    message = create(scripted, tools=[ANTHROPIC_TOOL], messages=[user("Hi"), *uses, user(outcomes)])
    prompt = scripted.ok("/detokenize", tokens=scripted.engine.submits[-1].prompt_ids)["prompt"]
    assert prompt.index("got a") < prompt.index("got b")
    assert message._request_id


def test_the_order_of_events(scripted):
    scripted.engine.will_say("Hi")
    events = events_of(scripted.post("/v1/messages", messages=[user("Hi")], stream=True))
    assert [event["type"] for event in events] == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"messages": [user([{"type": "video", "source": {}}])]}, "messages[0].content[0].type"),
        ({"messages": [user([{"type": "image", "source": {}}])]}, "content[0].source.type"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tool_choice": {"type": "any"}}, "no tools"),
        ({"messages": [calling(call("a", "set_lamp", "{}"), content="")]}, "tool_calls"),
        ({"tools": [{"name": "set_lamp", "parameters": {}}]}, "tools.parameters"),
        ({"messages": [user("Hi " * 9000)]}, "prompt is too long"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences has 65"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_refusals_have_anthropics_body(scripted, fields, says):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        create(scripted, **fields)
    assert refusal.value.body["type"] == "error"
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    assert says in refusal.value.body["error"]["message"]


def test_keys_unknown_models_and_a_failure_in_the_stream():
    with Stack(GatewaySettings(api_key=["unused"])) as api:
        engine = api.add("smol", models.profile(models.SMOL))
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            create(api, key="wrong")
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            create(api, model="claude")
        engine.fail_after = 1
        with pytest.raises(anthropic.APIStatusError, match="as scripted"):
            create(api, stream=True)
