"""Providers' models, against a mock with the habits and faults of the real ones."""

import base64
import json
import logging
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import anthropic
import openai
import pytest

from corral.cli.batch.requests import ServedModel
from corral.cli.calls import client_for, default_model
from corral.errors import SetupError
from harness.api import Api
from harness.batches import batch_when, chat_body, lines_of, results_in, start_batch
from harness.processes import free_port, wait_until
from tests.support import models
from tests.support.dialogues import user
from tests.support.people import as_person
from tests.support.providers import CUT, DONE, HANG, KEY, Refusal, call, chunk, saying, usage

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": WEATHER}]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": PARAMETERS}}
PICTURE = "data:image/png;base64,AAAA"
DIALECTS = {
    "/v1/chat/completions": {"messages": [user("Hi")]},
    "/v1/messages": {"messages": [user("Hi")]},
    "/v1/responses": {"input": "Hi"},
}


@pytest.fixture
def api(routed):
    api = Api(routed.url, "hosted", "both")
    api.mock, api.route = routed.mock, routed.route
    api.anthropic = anthropic.Anthropic(base_url=api.url, api_key="both", max_retries=0)
    return api


def ask(api, **fields):
    return api.post("/v1/chat/completions", **{"messages": [user("Hi")]} | fields)


def completion(api, stream, **fields):
    fields = {"model": api.model, "messages": [user("Hi")]} | fields
    if not stream:
        return api.client.chat.completions.create(**fields)
    with api.client.chat.completions.stream(stream_options={"include_usage": True}, **fields) as s:
        return s.get_final_completion()


def message(api, stream, **fields):
    fields = {"model": api.model, "messages": [user("Hi")], "max_tokens": 50} | fields
    if not stream:
        return api.anthropic.messages.create(**fields)
    with api.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def response(api, stream, **fields):
    fields = {"model": api.model, "input": "Hi"} | fields
    if not stream:
        return api.client.responses.create(**fields)
    with api.client.responses.stream(**fields) as events:
        return events.get_final_response()


def spent(api):
    rows = api.http.get("/usage?by=model").json()["rows"]
    return next((row for row in rows if row["model"] == "hosted"), {"requests": 0, "cost": 0})


def test_reasoning_text_and_calls_come_back_in_every_dialect(api, stream):
    reply = [
        {"choices": [], "prompt_filter_results": []},  # Azure's first chunk.
        b": OPENROUTER PROCESSING\n\n",
        b"data: \n\n",
        *(
            chunk(reasoning="Let me "),
            chunk(reasoning_content="see."),
            chunk(content="One moment."),
        ),
        *(call("", "weather", id="c1"), call("", "weather", 1, id="c2")),
        *(call('{"city":'), call('{"city":"Rome"}', index=1), call('"Oslo"}')),
        *(chunk("tool_calls"), usage(20, 9, prompt_tokens_details={"cached_tokens": 5}), DONE),
    ]
    api.mock.will(reply, reply, reply)
    cities = [{"city": "Oslo"}, {"city": "Rome"}]

    made = completion(api, stream, tools=TOOLS)
    said = made.choices[0].message
    assert (said.reasoning_content, said.content) == ("Let me see.", "One moment.")
    assert [json.loads(each.function.arguments) for each in said.tool_calls] == cities
    assert (made.model, made.choices[0].finish_reason) == ("hosted", "tool_calls")
    assert (made.usage.total_tokens, made.usage.prompt_tokens_details.cached_tokens) == (29, 5)

    made = message(api, stream, tools=[{"name": "weather", "input_schema": PARAMETERS}])
    assert [each.type for each in made.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert [each.input for each in made.content[2:]] == cities
    assert (made.stop_reason, made.usage.input_tokens, made.usage.output_tokens) == (
        "tool_use",
        20,
        9,
    )

    made = response(api, stream, tools=[{"type": "function", **WEATHER}])
    assert (made.output_text, [each.call_id for each in made.output[2:]]) == (
        "One moment.",
        ["c1", "c2"],
    )
    assert made.usage.total_tokens == 29
    assert api.mock.requests[0]["tools"] == api.mock.requests[1]["tools"] == TOOLS


def test_the_provider_gets_its_own_key_and_only_what_was_asked_for(api):
    result = [
        {"type": "text", "text": "Seen"},
        {"type": "image_url", "image_url": {"url": PICTURE}},
    ]
    calls = [{"id": "c", "type": "function", "function": {"name": "weather", "arguments": "{}"}}]
    history = [
        {"role": "developer", "content": "Be brief."},
        user("Hi"),
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c", "content": result},
    ]
    headers = {"x-api-key": "both", "cookie": "a=b", "x-forwarded-email": "a@example.com"}
    body = {"model": "hosted", "messages": history, "temperature": 0, "stop": "x", "user": "ann"}
    body["frequency_penalty"] = 0
    api.http.post("/v1/chat/completions", json=body, headers=headers).raise_for_status()
    (sent,), (headers,) = api.mock.requests, api.mock.headers
    assert headers["authorization"] == f"Bearer {KEY}"
    assert not {"x-api-key", "cookie", "x-forwarded-email"} & headers.keys()
    assert sent.keys() == {"model", "messages", "temperature", "stop", "stream", "stream_options"}
    assert (sent["model"], sent["temperature"], sent["stop"]) == ("large-5", 0, ["x"])
    assert [each["role"] for each in sent["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
        "user",
    ]
    assert sent["messages"][3]["content"] == "Seen"
    assert sent["messages"][4]["content"][1]["image_url"] == {"url": PICTURE}


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": True},
        {"guided_choice": ["a", "b"]},
        {"top_k": 5},
        {"logit_bias": {"5": 1}},
        {"continue_final_message": True},
        {"chat_template_kwargs": {"a": 1}},
        {"response_format": SCHEMA | {"json_schema": {"schema": {"type": "nothing"}}}},
        {"messages": [user([{"type": "image_url", "image_url": "http://127.0.0.1:1/a.png"}])]},
    ],
)
def test_what_a_provider_might_drop_or_misuse_is_refused(api, fields):
    assert ask(api, **fields).status_code == 400 and not api.mock.requests


def test_what_needs_token_ids_is_refused(api):
    for path, fields in {
        "/tokenize": {"prompt": "Hi"},
        "/v1/messages/count_tokens": {"messages": [user("Hi")]},
        "/v1/choose": {"prompt": "Hi", "options": ["a"]},
        "/v1/completions": {"prompt": "Hi"},
        "/v1/responses": {"input": "Hi", "background": True},
    }.items():
        assert "hosted runs at a provider" in api.refusal(path, **fields)["message"]


def test_a_schema_and_a_required_call_are_checked_here(api, stream):
    api.mock.will(
        saying('{"city":', '"Oslo"}'), saying('{"city": 5}'), saying("Sure!"), saying("No.")
    )
    assert '\\"Oslo\\"' in ask(api, response_format=SCHEMA, stream=stream).text
    assert api.mock.requests[0]["response_format"]["json_schema"]["schema"] == PARAMETERS
    for fields in [{"response_format": SCHEMA}] * 2 + [{"tools": TOOLS, "tool_choice": "required"}]:
        reply = ask(api, stream=stream, **fields)
        assert "invalid_output" in reply.text and '"finish_reason":"stop"' not in reply.text


def test_a_broken_or_unknown_call_is_never_passed_off_as_whole(api):
    ending = [chunk("tool_calls"), DONE]
    api.mock.will([call('{"city": "Os', "weather"), *ending], [call("{}", "rm"), *ending])
    made = message(api, False, tools=[{"name": "weather", "input_schema": PARAMETERS}])
    assert (made.stop_reason, made.content[0].input) == ("max_tokens", {})
    assert "which it was not offered" in ask(api, tools=TOOLS).text


def cities_called(api, pieces, **fields):
    api.mock.will([*pieces, chunk("tool_calls"), DONE])
    (choice,) = completion(api, False, tools=TOOLS, **fields).choices
    assert choice.finish_reason == "tool_calls"
    return [json.loads(each.function.arguments).get("city") for each in choice.message.tool_calls]


def test_a_repeated_name_begins_a_call_only_with_new_arguments(api):
    repeated = [call(each, "weather", id="c") for each in ('{"city":', '"A"}', "")]
    assert cities_called(api, [*repeated, chunk(tool_calls=[{"function": None, "index": 0}])]) == [
        "A"
    ]
    assert cities_called(api, [call('{"city":"A"}', "weather")] * 2) == ["A", "A"]
    assert cities_called(api, [call(" ", "weather")]) == [None]


def test_only_one_call_comes_back_if_only_one_may(api):
    both = [call('{"city":"A"}', "weather"), call('{"city":"B"}', "weather", 1)]
    assert cities_called(api, both, parallel_tool_calls=False) == ["A"]


def test_geminis_calls_keep_their_signatures_and_its_thoughts_are_counted(api):
    signed = {"google": {"thought_signature": "c2ln+/=="}}
    calls = [call('{"city":"A"}', "weather", None, id="", extra_content=signed)]
    calls.append(call('{"city":"B"}', "weather", None, id=""))
    api.mock.will([*calls, chunk("stop") | {"usage": usage(5, 4, total_tokens=30)["usage"]}, DONE])
    made = completion(api, False, tools=TOOLS)
    first, second = made.choices[0].message.tool_calls
    assert made.choices[0].finish_reason == "tool_calls" and first.id != second.id
    assert (
        made.usage.completion_tokens,
        made.usage.completion_tokens_details.reasoning_tokens,
    ) == (25, 21)

    foreign = {"role": "assistant", "tool_calls": [second.to_dict()]}
    result = {"role": "tool", "tool_call_id": first.id, "content": "Rain"}
    complaint = [{"error": {"message": "Function call is missing a thought_signature"}}]
    api.mock.will(Refusal(400, complaint))
    completion(
        api, False, messages=[user("Hi"), foreign, made.choices[0].message.to_dict(), result]
    )
    _, foreign, own, result = api.mock.requests[-1]["messages"]
    assert own["tool_calls"][0]["extra_content"] == signed
    assert own["tool_calls"][0]["id"] == result["tool_call_id"] and len(result["tool_call_id"]) < 40
    assert "skip_thought_signature_validator" in str(foreign)


def test_a_field_that_a_model_refuses_is_renamed_or_named_as_ignored(api):
    api.route(hosted={"hosted": api.mock.entry("reasoner")})
    api.mock.will(
        Refusal(400, {"error": {"message": "Unsupported: max_tokens. Use max_completion_tokens."}}),
        Refusal(400, {"error": {"message": "Unrecognized request argument: reasoning_effort"}}),
    )
    reply = ask(api, max_tokens=7, reasoning_effort="low")
    assert reply.is_success and reply.headers["x-corral-ignored"] == "reasoning_effort"
    ask(api, max_tokens=8)
    assert [each.get("max_completion_tokens") for each in api.mock.requests] == [None, 7, 7, 8]


@pytest.mark.parametrize(
    ("field", "words"),
    [
        ("parallel_tool_calls", "Unsupported parameter: 'parallel_tool_calls'"),
        ("max_tokens", "max_tokens is too large: 32000"),
        ("max_tokens", "The maximum context length is 8192, and you requested 32009"),
    ],
)
def test_a_refused_limit_that_holds_anyway_is_left_out(api, field, words):
    api.mock.will(Refusal(400, {"error": {"message": words}}))
    assert ask(api, tools=TOOLS, parallel_tool_calls=False, max_tokens=32000).is_success
    refused, taken = api.mock.requests
    assert refused.keys() - taken.keys() == {field}


def test_a_refusal_that_quotes_a_request_changes_no_other(api):
    api.mock.will(*[Refusal(400, {"error": {"message": "Bad name: max_completion_tokens"}})] * 2)
    assert ask(api, max_tokens=7).status_code == 400
    assert ask(api, max_tokens=8).is_success and api.mock.requests[-1]["max_tokens"] == 8


def test_the_cause_that_openrouter_wraps_is_read(api):
    error = {"message": "Provider returned error", "metadata": {"raw": "prompt is too long"}}
    api.mock.will(Refusal(400, {"error": error}))
    error = ask(api).json()["error"]
    assert error["code"] == "context_length_exceeded" and "is too long" in error["message"]


@pytest.mark.parametrize("path", DIALECTS)
@pytest.mark.parametrize(
    ("refusal", "status", "words"),
    [
        (
            Refusal(429, {"error": {"message": "Slow down"}}, {"retry-after": "17"}),
            429,
            "Slow down",
        ),
        (Refusal(503, b"<html>", {"retry-after": "17"}), 503, "answered 503"),
        (Refusal(400, {"error": {"message": f"Bad {KEY}"}}), 400, "Bad …"),
        (
            Refusal(400, {"error": {"code": "context_length_exceeded", "message": "Long"}}),
            400,
            "Long",
        ),
        (
            Refusal(401, {"error": {"message": f"Incorrect key {KEY[:9]}***"}}),
            502,
            "refused the key",
        ),
        (Refusal(404, {"error": "model not found"}), 502, "model not found"),
        (Refusal(307, {}, {"location": "/elsewhere"}), 502, "answered 307"),
        (Refusal(200, b"not json"), 502, "no chat completion"),
        ([chunk(role="assistant"), {"error": {"code": 429, "message": "Busy"}}], 429, "Busy"),
        ([CUT], 502, "broke off"),
        ([chunk(content="\ud83d")], 502, "no chat completion"),
        ([{"error": {"message": "\ud83d"}}], 502, "no chat completion"),
    ],
)
def test_its_errors_come_back_in_the_callers_dialect(
    api, path, stream, refusal, status, words, caplog
):
    api.mock.will(refusal)
    before = spent(api)["requests"]
    with caplog.at_level(logging.INFO):
        reply = api.post(path, **DIALECTS[path], stream=stream)
    assert reply.status_code == status and words in reply.json()["error"]["message"]
    assert ("type" in reply.json()) == (path == "/v1/messages")
    assert KEY[:9] not in reply.text + caplog.text + str([vars(each) for each in caplog.records])
    if isinstance(refusal, Refusal) and "retry-after" in refusal.headers:
        assert reply.headers["retry-after"] == "17"
    assert spent(api)["requests"] == before and len(api.mock.requests) == 1


def test_retry_after_may_be_a_date(api):
    api.mock.will(Refusal(429, {}, {"retry-after": formatdate(time.time() + 600, usegmt=True)}))
    assert 500 < int(ask(api).headers["retry-after"]) <= 600


@pytest.mark.parametrize(
    "ending",
    [
        [CUT],
        [],
        [DONE],
        [b'data: {"choices": [{"del'],
        [chunk("error") | {"error": {"code": "server_error", "message": "Gone"}}, DONE],
        [chunk("content_filter"), DONE],
        [chunk("stop"), CUT],
        [chunk("stop", images=[{"image_url": {"url": "data:,"}}]), DONE],
    ],
)
def test_a_cut_stream_is_an_error_and_never_a_whole_answer(api, stream, ending):
    api.route(prod={"to": "hosted", "fallback": ["v2"]})
    api.model = "prod"
    api.mock.will(*[[chunk(content="Half of"), *ending]] * 3)
    reply = ask(api, stream=stream)
    assert '"error"' in reply.text and "[DONE]" not in reply.text and "Hello" not in reply.text
    with pytest.raises(anthropic.APIError):
        message(api, stream)
    with pytest.raises((openai.APIError, RuntimeError)):
        response(api, stream)


@pytest.mark.parametrize(
    ("reason", "outcome"),
    [
        ("STOP", '"stop"'),
        ("MAX_TOKENS", '"length"'),
        ("SAFETY", "invalid_output"),
        ("content_filter: RECITATION", "invalid_output"),
        ("function_call_filter: MALFORMED_FUNCTION_CALL", "provider_failed"),
        ("abort", "provider_failed"),
    ],
)
def test_an_answer_is_whole_only_if_its_finish_reason_says_so(api, reason, outcome):
    api.mock.will(saying("Half of", finish=reason))
    assert outcome in ask(api).text


def test_a_provider_that_is_away_or_silent_is_passed_over(api):
    away = {"provider": {"url": f"http://127.0.0.1:{free_port()}/v1", "model": "m"}}
    hosted = {"hosted": away, "vectors": api.mock.entry(timeout=0.2)}
    api.route(hosted=hosted, prod={"to": "hosted", "fallback": ["vectors", "v2"]})
    assert "could not be reached" in ask(api).text
    api.mock.will([HANG], [HANG])
    assert "silent for 0.2 seconds" in ask(api, model="vectors").text
    assert ask(api, model="prod").json()["model"] == "v2"


@pytest.mark.parametrize("first", ["hosted", "short"])
def test_a_batch_waits_for_a_provider_that_is_away(api, first):
    prod = {"to": first, "fallback": ["hosted"]}
    away = {"provider": {"url": f"http://127.0.0.1:{free_port()}/v1", "model": "m"}}
    api.route(hosted={"hosted": away}, prod=prod)
    too_long = {"model": "prod", "messages": [user("word " * 100)]}
    batch = start_batch(api.client, lines_of([too_long]))
    wait_until(lambda: "could not be reached" in api.http.get(f"/v1/batches/{batch.id}").text)
    api.route(prod=prod)
    assert batch_when(api.client, batch).request_counts.completed == 1


def test_a_batch_outlasts_a_providers_errors_whose_words_stay_out_of_the_log(api, caplog):
    echo = {"error": {"message": "Failed on my secret plan"}}
    api.mock.will(Refusal(500, echo), Refusal(502, echo), Refusal(504, echo))
    with caplog.at_level(logging.INFO, "corral.gateway.generation.report"):
        batch = batch_when(api.client, start_batch(api.client, lines_of([chat_body("hosted")])))
    assert batch.request_counts.completed == 1
    causes = {record.fields.get("cause") for record in caplog.records}
    assert causes - {None} == {"The provider of hosted answered 500"}


def test_a_client_that_leaves_ends_the_call_and_pays_an_estimate(api):
    api.mock.will([chunk(content="x" * 400), HANG])
    before = spent(api)
    with api.chat(stream=True) as chunks:
        assert chunks.response.headers["x-corral-model"] == "hosted"
        next(chunks)
    assert api.mock.was_left.wait(30)
    wait_until(lambda: spent(api)["completion_tokens"] == before.get("completion_tokens", 0) + 100)


def test_a_provider_may_answer_whole_and_with_several_choices(api, stream):
    choices = [
        {"index": n, "message": {"content": f"No. {n}"}, "finish_reason": "stop"} for n in (1, 0)
    ]
    api.mock.will(Refusal(200, {"choices": choices}), saying("Only one"))
    assert [each.message.content for each in completion(api, stream, n=2).choices] == [
        "No. 0",
        "No. 1",
    ]
    assert "before the answer was whole" in ask(api, n=2, stream=stream).text


def test_a_budget_holds_for_a_provider_and_its_batches_cost_too(api):
    team = {"members": ["ann@example.com"], "models": ["hosted"], "budget": "0.1/day"}
    api.route(teams={"remote": team})
    ann = as_person(api, "ann")
    with ThreadPoolExecutor(12) as pool:  # Each costs 0.015.
        statuses = list(pool.map(lambda _: ask(ann, max_tokens=2).status_code, range(12)))
    assert sorted(statuses) == [200] * 7 + [429] * 5

    before = spent(api)["cost"]
    api.mock.will(Refusal(429, {}))
    batch = batch_when(api.client, start_batch(api.client, lines_of([chat_body("hosted")] * 3)))
    results = results_in(api.client, batch.output_file_id)
    assert [each["response"]["body"]["choices"][0]["message"]["content"] for each in results] == [
        "From afar"
    ] * 3
    assert spent(api)["cost"] == pytest.approx(before + 0.045)


def test_embeddings_come_back_in_order_or_not_at_all(api):
    packed = base64.b64encode(array("f", [3, 4])).decode()
    data = [{"index": 1, "embedding": packed}, {"embedding": [1, 2]}]
    api.mock.will(*[Refusal(200, {"data": data, "usage": {"prompt_tokens": 6}})] * 3)
    made = api.client.embeddings.create(model="vectors", input=["a", "b"], dimensions=2)
    assert [each.embedding for each in made.data] == [
        [1, 2],
        [3, 4],
    ] and made.usage.total_tokens == 6
    assert api.mock.requests[0] == {
        "model": "text-embedding-3",
        "input": ["a", "b"],
        "dimensions": 2,
    }
    for fields in ({"input": ["a", "b", "c"]}, {"input": ["a", "b"], "dimensions": 1}):
        api.refusal("/v1/embeddings", 502, model="vectors", **fields)

    api.route(prod={"to": "vectors", "fallback": ["hosted"]})
    assert "vectors differ" in api.refusal("/v1/embeddings", model="prod", input="a")["message"]


def test_embeddings_cost_only_what_can_be_used_and_stored(api):
    def tokens():
        rows = api.http.get("/usage?by=model").json()["rows"]
        return sum(row["prompt_tokens"] for row in rows if row["model"] == "vectors")

    before = tokens()
    for vector in ([], [1e39]):
        api.mock.will(Refusal(200, {"data": [{"embedding": vector}]}))
        api.refusal("/v1/embeddings", 502, model="vectors", input="a")
    unnumbered = [{"embedding": [1]}, {"embedding": [2], "index": None}]
    api.mock.will(Refusal(200, {"data": unnumbered, "usage": {"prompt_tokens": 2**80}}))
    made = api.client.embeddings.create(model="vectors", input=["a", "b"])
    assert [each.embedding for each in made.data] == [[1], [2]]
    wait_until(lambda: tokens() == before + 2**31)


def test_it_is_marked_as_external_and_enters_the_arena_only_if_its_entry_says_so(api):
    cards = {card["id"]: card for card in api.http.get("/v1/models").json()["data"]}
    assert [name for name in cards if cards[name]["external"]] == ["hosted", "vectors"]
    assert cards["vectors"]["kind"] == "embedding"
    assert not any(KEY in api.http.get(path).text for path in ("/v1/models", "/status"))

    def is_drawn():
        api.mock.reset()
        for _ in range(20):
            battle = api.http.post("/arena/battles").json()["id"]
            for side in "ab":
                path = f"/arena/battles/{battle}/{side}/chat/completions"
                assert "hosted" not in api.ok(path, messages=[user("Hi")])["model"]
        return bool(api.mock.requests)

    assert not is_drawn()
    api.route(hosted={"hosted": api.mock.entry() | {"arena": True}})
    assert is_drawn()


def test_a_request_without_a_model_goes_to_no_provider(routed):
    routed.route(teams={"remote": {"members": ["ann@example.com"], "models": ["hosted"]}})
    reply = ask(as_person(routed, "ann"), model=None)
    assert "model is required" in reply.text and not routed.mock.requests


def test_a_command_takes_no_provider_in_place_of_a_model_that_is_down(stack):
    hosted = {"hosted": {"provider": {"url": "http://127.0.0.1:1/v1", "model": "m"}}}
    stack.apply(hosted=hosted)
    client = client_for(stack.url, None)
    with pytest.raises(SetupError, match="Pass --model"):
        default_model(client)
    with pytest.raises(SetupError, match="--model"):
        ServedModel.choose(stack.http.get("/status").json()["models"], None)
    engine = stack.add("own", models.profile(models.SMOL))
    stack.apply(hosted=hosted, routes={"prod": {"to": "own", "fallback": ["hosted"]}})
    assert default_model(client) == "own"
    engine.stop()
    wait_until(lambda: not stack.workers())
    with pytest.raises(SetupError, match="has no ready model"):
        default_model(client)
