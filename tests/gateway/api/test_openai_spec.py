"""Every kind of reply and event on the OpenAI routes, against OpenAI's specification."""

import pytest

from tests.support.dialogues import LAMP_CALL, RESPONSES_TOOL, TOOL, user
from tests.support.openai_spec import check, events_of

SAYINGS = {
    "text": ("Hello 🦩", {}),
    "empty": ("", {}),
    "cut": ("one two three four", {"max": 2}),
    "everything": (f"<think>Dark.</think>Right.{LAMP_CALL}{LAMP_CALL}", {"tools": True}),
    "logprobs": ("a🦩", {"logprobs": True}),
}


@pytest.mark.parametrize(("text", "how"), SAYINGS.values(), ids=SAYINGS)
def test_chat(scripted, text, how):
    scripted.engine.will_say(text)
    body = {"messages": [user("Hi")], "max_tokens": how.get("max"), "n": 2}
    body |= {"tools": [TOOL]} if "tools" in how else {}
    body |= {"logprobs": True, "top_logprobs": 1} if "logprobs" in how else {}
    check("CreateChatCompletionResponse", scripted.ok("/v1/chat/completions", **body))
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    for event in events_of(scripted.post("/v1/chat/completions", **body)):
        check("CreateChatCompletionStreamResponse", event)


@pytest.mark.parametrize(("text", "how"), SAYINGS.values(), ids=SAYINGS)
def test_responses(scripted, text, how):
    scripted.engine.will_say(text)
    body = {"input": "Hi", "max_output_tokens": how.get("max"), "metadata": {"a": "b"}}
    body |= {"tools": [RESPONSES_TOOL]} if "tools" in how else {}
    if "logprobs" in how:
        body |= {"include": ["message.output_text.logprobs"], "top_logprobs": 1}
    response = scripted.ok("/v1/responses", **body)
    check("Response", response)
    check("Response", scripted.http.get(f"/v1/responses/{response['id']}").json())
    for event in events_of(scripted.post("/v1/responses", **body, stream=True)):
        check("ResponseStreamEvent", event)


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": {"type": "function", "name": "set_lamp"}},
        {
            "tool_choice": {
                "type": "allowed_tools",
                "tools": [{"type": "function", "name": "set_lamp"}],
            }
        },
        {"text": {"format": {"type": "json_schema", "schema": {"type": "object"}}}},
        {"text": {"format": {"type": "json_object"}}, "instructions": "Be brief."},
    ],
)
def test_a_response_repeats_its_request_in_valid_form(scripted, fields):
    bare = {"type": "function", "name": "set_lamp"}
    check("Response", scripted.ok("/v1/responses", input="Hi", tools=[bare], **fields))


def test_completions(scripted):
    body = {"prompt": ["a", "b"], "logprobs": 1}
    check("CreateCompletionResponse", scripted.ok("/v1/completions", **body))
    for event in events_of(scripted.post("/v1/completions", **body, stream=True)):
        # The specification has one schema for both, and so forgets a chunk's null.
        for choice in event["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "stop"
        check("CreateCompletionResponse", event)


def test_models_counts_and_errors(scripted):
    check("ListModelsResponse", scripted.http.get("/v1/models").json())
    check("Model", scripted.http.get("/v1/models/smol").json())
    check("TokenCountsResource", scripted.ok("/v1/responses/input_tokens", input="Hi"))
    check("ErrorResponse", scripted.post("/v1/responses", input=5).json())
    check("ErrorResponse", scripted.http.delete("/v1/responses/resp_none").json())


def test_the_judge_does_find_faults(scripted):
    response = scripted.ok("/v1/responses", input="Hi")
    del response["output"][0]["content"][0]["annotations"]
    with pytest.raises(AssertionError):
        check("Response", response)
