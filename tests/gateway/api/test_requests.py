"""The interface's rules and limits."""

import json

import pytest

from corral.gateway.api.openai.chat import ChatRequest
from corral.protocol.wire import Sampling
from corral.settings import GatewaySettings, Limits
from harness.processes import wait_until
from tests.support import models
from tests.support.dialogues import user
from tests.support.scripted import Stack

CHAT, COMP = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]


def submitted(api, path=CHAT, **body):
    api.ok(path, **({"messages": HI} if path == CHAT else {}) | body)
    return api.engine.submits[-1]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"temperature": 2.5}, "temperature", ["2.5", "less than or equal to 2"]),
        ({"temperature": "hot"}, "temperature", ['"hot"', "number"]),
        ({"n": 0}, "n", ["was 0", "1"]),
        ({"n": 129}, "n", ["129", "128", "--max-n"]),
        ({"n": True}, "n", ["integer"]),
        ({"max_tokens": 0}, "max_tokens", ["is 0"]),
        ({"max_completion_tokens": 0}, "max_completion_tokens", ["is 0"]),
        ({"max_tokens": -2}, "max_tokens", ["-2", "-1"]),
        ({"min_tokens": 9, "max_tokens": 5}, "min_tokens", ["9", "5"]),
        ({"min_tokens": 10**30}, "min_tokens", ["room for"]),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", ["21", "20"]),
        ({"top_logprobs": 2}, "top_logprobs", ["logprobs to be true"]),
        ({"stop": ["x"] * 65}, "stop", ["65", "64"]),
        ({"stop": [1]}, "stop[0]", ["string"]),
        ({"stop_token_ids": [-1]}, "stop_token_ids", ["-1", "49151"]),
        ({"logit_bias": {"49152": 1}}, "logit_bias", ["49152", "49151"]),
        ({"logit_bias": {"word": 1}}, "logit_bias", ['"word"']),
        ({"logit_bias": {"5": 101}}, "logit_bias.5", ["101", "100"]),
        ({"messages": None}, "messages", ["required"]),
        ({"messages": []}, "messages", ["empty"]),
        ({"messages": ["Hi"]}, "messages[0]", ["object"]),
        ({"messages": HI * 10_001}, "messages", ["10001", "10000"]),
        (
            {"messages": [{"role": "robot", "content": "x"}]},
            "messages[0].role",
            ['"robot"', "user"],
        ),
        ({"messages": [{"role": "user"}]}, "messages[0].content", ["required"]),
        (
            {"messages": [{"role": "user", "content": [{"text": "x"}]}]},
            "messages[0].content[0].type",
            ["required"],
        ),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
                ]
            },
            "messages[0].content[0]",
            ["takes only text"],
        ),
        ({"modalities": ["text", "audio"]}, "modalities", ["audio"]),
        ({"n_predict": 5}, "n_predict", ["not supported"]),
        ({"stop_token_ids": [*range(65)]}, "stop_token_ids", ["65", "64"]),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens", ["not supported"]),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", ["messages"]),
    ],
)
def test_a_refusal_names_the_field_the_value_and_the_limit(scripted, body, param, words):
    error = scripted.refusal(CHAT, **{"messages": HI, "stream": True} | body)
    assert error["param"] == param
    assert all(word in error["message"] for word in [param, *words]), error["message"]


@pytest.mark.parametrize(
    "prompt", ["", [], [[]], [49152], [-1], [[1], "a"], 5, [1.5], ["a"] * 10_001]
)
def test_a_bad_prompt_is_refused(scripted, prompt):
    assert scripted.refusal(COMP, prompt=prompt)["param"].startswith("prompt")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not valid"),
        (b"{", "not valid"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\xff"}', "not valid"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid"),
        (b'{"prompt": "a", "temperature": 1e999}', "range"),
        (b'{"prompt": "a", "x": ' + b"[" * 128 + b"]" * 128 + b"}", "129 levels"),
        (b"[" * 150_000, "limit is 128"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_broken_body_is_refused(scripted, content, words):
    response = scripted.http.post(COMP, content=content)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (COMP, {"prompt": "cut here \ud83d"}, "prompt"),
        (COMP, {"prompt": ["🦩", "\udda9 cut"]}, "prompt[1]"),
        (CHAT, {"messages": [user("🦩"), user("cut \ud83d")]}, "messages[1].content"),
        ("/v1/responses", {"input": "a", "metadata": {"\ud83d": ""}}, "metadata.\\ud83d"),
        ("/v1/messages", {"system": "cut here \ud83d"}, "system"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_half_a_surrogate_pair_is_named_with_its_field(scripted, path, body, param):
    response = scripted.http.post(path, content=json.dumps(body))
    message = response.json()["error"]["message"]
    assert response.status_code == 400
    assert message.startswith(f"{param} has \\ud") and "half of a UTF-16 surrogate pair" in message


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_refused(scripted, chunked):
    content = b" " * (32 * 2**20 + 1)
    response = scripted.http.post(COMP, content=iter([content]) if chunked else content)
    assert response.status_code == 413
    assert "33554432" in response.json()["error"]["message"]


def test_brackets_inside_strings_are_not_objects(scripted):
    assert (
        scripted.ok("/tokenize", prompt='\\"[{\\' * 110_000, return_token_strs=False)["count"] > 0
    )


def test_the_odd_one_of_a_list_is_the_one_blamed(scripted):
    assert scripted.refusal(COMP, prompt=[1, 2, "a"])["param"] == "prompt[2]"
    assert scripted.refusal(COMP, prompt=["a", ""])["param"] == "prompt[1]"


def test_a_limit_can_be_raised():
    with Stack(GatewaySettings(limits=Limits(max_n=200))) as stack:
        stack.add("smol", models.profile(models.SMOL))
        assert len(stack.chat(n=200).choices) == 200


def test_null_and_empty_mean_absent(scripted):
    plain = submitted(scripted)
    nulls = dict.fromkeys({*ChatRequest.model_fields, *ChatRequest.refused} - {"messages", "model"})
    for body in (nulls, {"tools": []}, {"tool_choice": "none"}, {"stop": ""}, {"stop": [""]}):
        submit = submitted(scripted, **body)
        assert (submit.prompt_ids, submit.sampling, submit.stop_ids) == (
            plain.prompt_ids,
            Sampling(),
            {2},
        )
        assert scripted.say(**body) == ("Hello there", "stop")


def test_a_replayed_assistant_message_may_hold_nulls_and_unknown_keys(scripted):
    plain = {"role": "assistant", "content": "Hello"}
    replayed = plain | {"refusal": None, "function_call": None, "tool_calls": None, "mood": "calm"}
    assert submitted(scripted, messages=[*HI, replayed, *HI]).prompt_ids == models.chat_ids(
        models.SMOL, [*HI, plain, *HI]
    )


def test_max_tokens_beyond_the_context_or_absent_means_the_rest_of_it(scripted):
    for max_tokens in (-1, None, 1_000_000, 10**30):
        submit = submitted(scripted, max_tokens=max_tokens)
        assert len(submit.prompt_ids) + submit.max_tokens == 8192
    assert submitted(scripted, max_completion_tokens=3).max_tokens == 3
    assert submitted(scripted, max_tokens=4.0).max_tokens == 4


def test_sampling_fields_reach_the_worker(scripted):
    fields = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "min_tokens": 1}
    fields |= {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": -0.3}
    assert submitted(scripted, logit_bias={"5": -2}, **fields).sampling == Sampling(
        logit_bias={5: -2}, **fields
    )


def test_unknown_fields_are_named_in_a_header(scripted):
    messages = [
        {"role": "user", "content": "Hi", "mood": "calm", "name": "ann", "reasoning_content": "hm"}
    ]
    response = scripted.post(
        CHAT, messages=messages, chat_template_kwargs={"x": 1}, **{"größe\r\n": 1}
    )
    assert response.status_code == 200
    assert response.headers["x-corral-ignored"].split(", ") == [
        *(
            "gr%C3%B6%C3%9Fe%0D%0A",
            "messages.mood",
            "chat_template_kwargs.x",
            "messages.name",
            "messages.reasoning_content",
        )
    ]
    assert "x-corral-ignored" not in scripted.post(CHAT, messages=HI).headers


def test_replies_name_the_request_and_the_worker(scripted, stream):
    response = scripted.post(CHAT, messages=HI, stream=stream)
    assert response.headers["x-corral-worker"] == scripted.workers()[0]["id"]
    assert response.headers["x-request-id"] != scripted.post(CHAT).headers["x-request-id"]
    assert (
        scripted.http.get("/health", headers={"x-request-id": "mine"}).headers["x-request-id"]
        == "mine"
    )


def test_a_body_is_json_whatever_curl_calls_it(scripted):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert (
        scripted.http.post(COMP, content=json.dumps({"prompt": "a"}), headers=headers).status_code
        == 200
    )


def test_unknown_models_and_routes_get_404(scripted):
    assert "Served: smol" in scripted.refusal(CHAT, 404, model="other", messages=HI)["message"]
    assert "/v1" in scripted.refusal("/chat/completions", 404)["message"]
    assert scripted.http.get(CHAT).status_code == 405


def test_a_model_without_workers_gets_503_and_is_still_counted(stack):
    assert (stack.http.get("/health").status_code, stack.http.get("/ready").status_code) == (
        200,
        503,
    )
    engine = stack.add("team/smol", models.profile(models.SMOL), context_length=500)
    assert stack.http.get("/ready").status_code == 200
    assert [(model.id, model.max_model_len) for model in stack.client.models.list()] == [
        ("team/smol", 500)
    ]
    assert stack.client.models.retrieve("team/smol").id == "team/smol"

    engine.stop()
    wait_until(lambda: stack.http.get("/status").json()["workers"] == [])
    response = stack.post(CHAT, messages=HI)
    assert (response.status_code, response.headers["retry-after"]) == (503, "2")
    assert stack.client.models.list().data == []
    assert stack.ok("/tokenize", prompt="Hello there")["max_model_len"] == 500


def test_failed_requests_keep_no_slot(scripted):
    scripted.engine.failure = "scripted failure"
    for _ in range(20):
        assert scripted.refusal(CHAT, 502, messages=HI, n=2)["message"] == "scripted failure"
    scripted.engine.reset()
    assert scripted.say() == ("Hello there", "stop")
    assert wait_until(lambda: scripted.load() == (0, 0))


def test_tokenize_and_detokenize_are_inverse(scripted):
    text, reference = "Snow 🦩<|im_end|>", models.reference_tokenizer(models.SMOL)
    reply = scripted.ok("/tokenize", prompt=text)
    assert reply == {
        "count": len(reference.encode(text)),
        "max_model_len": 8192,
        "tokens": reference.encode(text),
        "token_strs": reference.tokenize(text),
    }
    assert scripted.http.post("/tokenize", json={"content": text}).json() == reply
    assert scripted.ok("/detokenize", tokens=reply["tokens"]) == {"prompt": text}
    assert scripted.refusal("/detokenize", tokens=[10**9])["param"] == "tokens"


def test_the_openapi_document_has_typed_bodies(scripted):
    schemas = scripted.http.get("/openapi.json").json()["components"]["schemas"]
    assert schemas["ChatRequest"]["required"] == ["messages"]
    assert schemas["Tokenized"]["properties"]["count"]["type"] == "integer"
