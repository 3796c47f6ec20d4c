"""The Responses API, through OpenAI's client, with a scripted engine."""

import openai
import pytest

from corral.settings import GatewaySettings, Limits
from tests.support import models
from tests.support.dialogues import (
    LAMP_CALL,
    RESPONSES_TOOL,
    TOOL,
    assistant,
    call,
    calling,
    result,
    system,
    user,
)
from tests.support.families import family
from tests.support.openai_spec import check, events_of
from tests.support.responses import assert_prompt_was, respond
from tests.support.scripted import Stack, last_prompt


def test_reasoning_text_and_calls_come_as_items_in_that_order(scripted, stream):
    thoughts = ("<think>", "It is dark.", "</think>")
    scripted.engine.will_say(*thoughts, "One 🦩", LAMP_CALL, "moment.", LAMP_CALL)
    response = respond(scripted, stream, input="Hi", tools=[RESPONSES_TOOL])
    reasoning, message, first, second, afterword = response.output
    assert reasoning.content[0].text == "It is dark."
    assert message.content[0].text == "One 🦩"
    assert afterword.content[0].text == "moment."
    assert (first.name, first.arguments) == ("set_lamp", '{"on": true}')
    assert first.call_id != second.call_id
    assert response.usage.output_tokens == len(scripted.engine.script) + 1
    assert response.usage.output_tokens_details.reasoning_tokens == sum(
        len(scripted.engine.tokenizer.encode(piece)) for piece in thoughts
    )


def test_a_cut_answer_is_incomplete(scripted, stream):
    response = respond(scripted, stream, input="Hi", max_output_tokens=1)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.output_text == "Hello"
    assert response.usage.output_tokens_details.reasoning_tokens == 0


def test_a_chain_keeps_every_turn_but_not_old_instructions(scripted, stream):
    tools = [RESPONSES_TOOL]
    scripted.engine.will_say("Right.", LAMP_CALL)
    first = respond(scripted, stream, input="Lamp on.", instructions="Old.", tools=tools)
    call_id = first.output[1].call_id
    scripted.engine.will_say("It is on.")
    output = {"type": "function_call_output", "call_id": call_id, "output": "done"}
    second = respond(scripted, stream, input=[output], previous_response_id=first.id, tools=tools)
    scripted.client.responses.delete(first.id)

    last = {"input": "Thanks.", "instructions": "New.", "previous_response_id": second.id}
    third = respond(scripted, stream, tools=tools, **last)
    messages = [
        system("New."),
        user("Lamp on."),
        calling(call(call_id, "set_lamp", '{"on": true}'), content="Right."),
        result(call_id, "done"),
        assistant("It is on."),
        user("Thanks."),
    ]
    assert_prompt_was(scripted, messages, tools=[TOOL])
    count = scripted.ok("/v1/responses/input_tokens", tools=tools, **last)["input_tokens"]
    assert count == third.usage.input_tokens


def test_output_goes_back_in_as_items_or_as_references(scripted):
    first = respond(scripted, input="Hi")
    for item in (first.output[0], {"type": "item_reference", "id": first.output[0].id}):
        respond(scripted, input=[user("Hi"), item, user("More.")])
        assert_prompt_was(scripted, [user("Hi"), assistant("Hello there"), user("More.")])


def test_items_between_calls_are_one_turn_whose_results_keep_their_calls(scripted):
    first, second = (
        {"type": "function_call", "call_id": name, "name": "set_lamp", "arguments": "{}"}
        for name in "ab"
    )
    outputs = [{"type": "function_call_output", "call_id": n, "output": n} for n in "ab"]
    encoded = {"type": "reasoning", "encrypted_content": "x"}
    items = [encoded, user("Hi"), assistant("One."), first, assistant("Two."), second, *outputs]
    respond(scripted, input=items, tools=[RESPONSES_TOOL])
    turn = calling(*(call(name, "set_lamp", "{}") for name in "ab"), content="One.\nTwo.")
    assert_prompt_was(
        scripted, [user("Hi"), turn, result("a", "a"), result("b", "b")], tools=[TOOL]
    )


def test_what_references_stand_for_counts_as_part_of_the_body():
    with Stack(GatewaySettings(limits=Limits(max_body_bytes=2000))) as api:
        api.add("smol", models.profile(models.SMOL))
        reference = {"id": respond(api, input="Hi").output[0].id}
        assert api.ok("/v1/responses/input_tokens", input=[reference] * 2)["input_tokens"]
        error = api.refusal("/v1/responses/input_tokens", input=[reference] * 20)
        assert "--max-body-bytes" in error["message"]


def test_get_and_delete(scripted):
    made, responses = scripted.ok("/v1/responses", input="Hi"), scripted.client.responses
    assert scripted.http.get(f"/v1/responses/{made['id']}").json() == made
    with pytest.raises(openai.BadRequestError, match="only sent whole"):
        responses.retrieve(made["id"], stream=True)
    responses.delete(made["id"])
    unstored = scripted.ok("/v1/responses", input="Hi", store=False)
    for gone in (made["id"], unstored["id"]):
        for act in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError, match=gone):
                act(gone)
        error = scripted.refusal("/v1/responses", 404, input="Hi", previous_response_id=gone)
        assert error["param"] == "previous_response_id"


def test_a_stored_response_belongs_to_its_key():
    with Stack(GatewaySettings(api_key=["unused", "other"])) as api:
        api.add("smol", models.profile(models.SMOL))
        made, other = respond(api, input="Hi"), api.client.with_options(api_key="other").responses
        for attempt in (
            lambda: other.retrieve(made.id),
            lambda: other.delete(made.id),
            lambda: other.create(model="smol", input="Hi", previous_response_id=made.id),
            lambda: other.create(model="smol", input=[{"id": made.output[0].id}]),
        ):
            with pytest.raises(openai.NotFoundError):
                attempt()
        assert api.client.responses.retrieve(made.id).output_text == "Hello there"


def test_a_gateway_that_stores_nothing_says_so():
    with Stack(GatewaySettings(store_bytes=0)) as api:
        api.add("smol", models.profile(models.SMOL))
        assert api.ok("/v1/responses", input="Hi")["store"] is False
        assert api.refusal("/v1/responses", input="Hi", store=True)["param"] == "store"


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"tools": [{"type": "fuction", "name": "shell"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"tool_choice": {"type": "function", "name": "x"}}, "tool_choice names"),
        ({"input": [user([{"type": "input_image", "image_url": "x"}])]}, "takes only text"),
        ({"input": [{"type": "web_search_call", "id": "ws_1"}]}, "input[0].type"),
        ({"tools": [TOOL]}, "tools[0].name is required"),
        ({"input": [calling(call("a", "set_lamp", "{}"))]}, "tool_calls"),
        ({"system": "Be brief."}, "system"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"input": []}, "input is empty"),
        ({"background": True, "store": False}, "background"),
        ({"truncation": "middle"}, "truncation"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"top_logprobs": 2}, "include"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "text", "schema": {}}}}, "json_schema"),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "both set"),
    ],
)
def test_what_cannot_be_done_is_refused(scripted, fields, says):
    assert says in scripted.refusal("/v1/responses", **{"input": "Hi", **fields})["message"]


def test_a_stream_that_fails_ends_with_what_it_had(stack):
    engine = stack.add("smol", models.profile(models.SMOL))
    engine.fail_after = 1
    *_, error, failed = events_of(stack.post("/v1/responses", input="Hi", stream=True))
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert failed["response"]["output"][0]["content"][0]["text"] == "Hello"
    for event in (error, failed):
        check("ResponseStreamEvent", event)


@pytest.mark.parametrize("all_at_once", [False, True])
def test_log_probabilities_belong_to_the_text_alone(scripted, stream, all_at_once):
    scripted.engine.will_say("<think>", "Dark.", "</think>", "One 🦩", LAMP_CALL, "two.")
    scripted.engine.all_at_once = all_at_once
    fields = {"include": ["message.output_text.logprobs"], "tools": [RESPONSES_TOOL]}
    response = respond(scripted, stream, input="Hi", **fields)
    parts = [item.content[0] for item in response.output if item.type == "message"]
    spelt = [bytes(byte for entry in part.logprobs for byte in entry.bytes) for part in parts]
    assert [text.decode() for text in spelt] == [part.text for part in parts] == ["One 🦩", "two."]


def test_reasoning_comes_back_from_its_encrypted_content_alone(stack, stream):
    stack.add("qwen", family("qwen3").profile).will_say("<think>\nDark 🦩.\n</think>", LAMP_CALL)
    fields = {"store": False, "include": ["reasoning.encrypted_content"], "tools": [RESPONSES_TOOL]}
    reasoning, made = respond(stack, stream, input="Hi", **fields).output
    encoded = {"type": "reasoning", "summary": [], "encrypted_content": reasoning.encrypted_content}
    output = {"type": "function_call_output", "call_id": made.call_id, "output": "done"}
    respond(stack, stream, input=[user("Hi"), encoded, made, output], **fields)
    turn = calling(call(made.call_id, "set_lamp", made.arguments), reasoning_content="Dark 🦩.")
    assert_prompt_was(stack, [user("Hi"), turn, result(made.call_id, "done")], tools=[TOOL])
    assert "Dark 🦩." in last_prompt(stack)


def test_another_servers_encrypted_reasoning_is_named_as_ignored(scripted):
    foreign = {"type": "reasoning", "encrypted_content": "gAAAAB"}
    reply = scripted.post("/v1/responses", input=[foreign, user("Hi")])
    assert reply.headers["x-corral-ignored"] == "input.encrypted_content"
