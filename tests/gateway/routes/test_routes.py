"""Routes and their fallbacks."""

import asyncio
import logging
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed

import anthropic
import pytest

from corral.policy import Policy
from corral.policy.routes import Route, Traits, draw
from corral.protocol.controller_client import ControllerClient
from harness.api import Api
from harness.batches import batch_when, chat_body, lines_of, results_in, start_batch
from harness.cluster import metric
from harness.processes import wait_until
from tests.support import models
from tests.support.dialogues import user
from tests.support.providers import Refusal
from tests.support.scripted import Stack

SPLIT = {"to": {"smol": 50, "short": 50}}
LONG = "word " * 100


def client(api, key="of-prod", model="prod"):
    return Api(api.url, model, key)


def ask(api, text="Hi", **fields):
    return api.post("/v1/chat/completions", messages=[user(text)], **fields)


def drawn(weights, seeds=range(4000)):
    routes = {"prod": Route(to=weights)}
    return [draw(routes, "prod", seed.to_bytes(8), bool)[0][-1] for seed in seeds]


def test_shares_follow_the_weights_and_a_change_moves_as_few_as_it_must():
    before, after = drawn({"v1": 90, "v2": 10, "v3": 0}), drawn({"v1": 50, "v2": 50})
    assert Counter(before).keys() == {"v1", "v2"}
    assert 340 < Counter(before)["v2"] < 460 and 1900 < Counter(after)["v2"] < 2100
    assert ("v2", "v1") not in zip(before, after, strict=True)


def test_a_route_stays_as_it_was_until_its_new_model_is_ready():
    earlier = Policy(routes={"prod": Route(to="v1"), "other": Route(to="v1")})
    later = Policy(routes={"prod": Route(to={"v1": 9, "v2": 1}), "other": Route(to="v0")})
    waiting = later.as_far_as_ready(earlier, {"v0"})
    assert (waiting.routes["prod"].members, waiting.routes["other"].members) == (["v1"], ["v0"])
    assert later.as_far_as_ready(waiting, {"v2"}) is later


@pytest.mark.parametrize("after", ["route", "model"])
@pytest.mark.parametrize("before", ["route", "provider", "model"])
def test_a_name_answers_as_before_until_what_it_becomes_is_ready(before, after):
    hosted = {"provider": {"url": "https://api.example.com/v1", "model": "m"}}
    earlier = {
        "route": Policy(routes={"prod": Route(to="inner"), "inner": Route(to="v1")}),
        "provider": Policy(hosted={"prod": hosted}),
        "model": Policy(),
    }[before]
    ready = {"prod" if before == "model" else "v1"}
    new = "v2" if after == "route" else "prod"
    later = Policy(routes={"prod": Route(to="v2")} if after == "route" else {})
    waiting = later.as_far_as_ready(earlier, ready, [new])
    assert waiting == later.as_far_as_ready(waiting, ready, [new]) == earlier
    assert later.as_far_as_ready(waiting, {*ready, new}, [new]) is later


def test_a_route_mixes_neither_kinds_nor_embedders_whose_vectors_differ():
    models = [("a", "embedding", "1"), ("copy", "embedding", "1"), ("b", "embedding", "2")]
    traits = {each[0]: Traits(*each) for each in [*models, ("chat", "generation", "3")]}
    routes = {
        "fine": Route(to={"a": 1, "copy": 1, "b": 0}),
        "vectors": Route(to="fine", fallback=["b"]),
        "kinds": Route(to={"chat": 1, "a": 1}),
    }
    faults = Policy(routes=routes).mixing_faults(traits)
    assert faults.keys() == {"vectors", "kinds"} and "whose vectors differ" in faults["vectors"]


def test_everything_names_the_model_that_answered(routed, caplog):
    routed.route(prod={"to": "v2"}, alias={"to": "prod"})
    api = client(routed, "all", "alias")
    before = routed.http.get("/metrics").text
    with caplog.at_level(logging.INFO, "corral.gateway.generation.report"):
        reply = ask(api)
        wait_until(lambda: caplog.records)
    assert reply.json()["model"] == reply.headers["x-corral-model"] == "v2"
    assert {chunk.model for chunk in api.chat(stream=True)} == {"v2"}
    assert api.ok("/v1/messages", messages=[user("Hi")])["model"] == "v2"
    assert api.ok("/v1/responses", input="Hi")["model"] == "v2"
    assert (caplog.records[0].fields["asked"], caplog.records[0].fields["model"]) == ("alias", "v2")
    assert (
        "alias" not in api.http.get("/usage?by=model").text and "v2" in api.http.get("/usage").text
    )
    after = routed.http.get("/metrics").text
    assert after != before and 'model="alias"' not in after


def test_a_conversation_stays_with_one_model_in_every_dialect_and_count(routed):
    routed.route(prod=SPLIT)
    api, seen = client(routed), set()
    for number in range(8):
        opening = [user(f"Topic {number}")]
        first = api.ok("/v1/chat/completions", messages=opening)
        later = [*opening, {"role": "assistant", "content": "So?"}, user(f"More {number}")]
        timed = [{"role": "system", "content": f"It is {number} o'clock."}, *later]
        stored = api.ok("/v1/responses", input=f"Topic {number}")
        replies = [
            api.ok("/v1/chat/completions", messages=timed),
            api.ok("/v1/messages", messages=later),
            api.ok("/v1/responses", input="More", previous_response_id=stored["id"]),
        ]
        assert {reply["model"] for reply in replies} == {first["model"]}
        counts = [
            api.ok("/tokenize", messages=opening)["count"],
            api.ok("/tokenlen", inputs=[[user("Other")], opening])["results"][1]["count"],
            api.ok("/v1/messages/count_tokens", messages=opening)["input_tokens"],
            api.ok("/v1/responses/input_tokens", input=opening)["input_tokens"],
        ]
        assert set(counts) == {first["usage"]["prompt_tokens"]}
        seen.add(first["model"])
    assert seen == {"smol", "short"}


def test_one_callers_embeddings_are_shared_out(routed):
    copy = routed.mock.entry("text-embedding-3")
    routed.route(hosted={"hosted": copy}, prod={"to": {"hosted": 1, "vectors": 1}})
    routed.mock.will(*[Refusal(200, {"data": [{"embedding": [1]}]})] * 30)
    api = client(routed)
    seen = {api.ok("/v1/embeddings", input=f"Text {n}")["model"] for n in range(30)}
    assert seen == {"hosted", "vectors"}


def test_token_ids_go_only_where_they_mean_the_same(routed):
    routed.route(prod=SPLIT)
    api = client(routed)
    for path, fields in [("/v1/completions", {"prompt": [5]}), ("/detokenize", {"tokens": [5]})]:
        assert "tokenizers differ" in api.refusal(path, **fields)["message"]
    routed.route(prod={"to": "smol", "fallback": ["short", "v2"]})
    routed.engines["smol"].failure = "It broke."
    assert api.ok("/v1/completions", prompt="Hi")["model"] == "short"
    assert api.ok("/v1/completions", prompt=[5])["model"] == "v2"


def test_a_route_is_listed_with_what_all_of_its_members_have(routed):
    routed.route(prod=SPLIT | {"fallback": ["hosted"]})
    (card,) = client(routed).http.get("/v1/models").json()["data"]
    assert (card["id"], card["max_model_len"], card["external"]) == ("prod", 64, True)
    assert not client(routed, "all").http.get("/v1/models/prod").json()["external"]
    assert ask(client(routed, model="smol")).status_code == 403
    assert routed.http.delete("/v1/models/prod").status_code == 409


@pytest.mark.parametrize("fault", ["no worker", "failure", "context"])
def test_fallbacks_are_tried_in_order(routed, stream, fault):
    first = {"no worker": "absent", "failure": "smol", "context": "short"}[fault]
    routed.route(prod={"to": first, "fallback": ["missing", "v2", "hosted"]})
    routed.engines["smol"].failure = "It broke."
    before = metric(routed, "corral_fallbacks_total")
    reply = ask(client(routed), LONG, stream=stream)
    assert (reply.status_code, reply.headers["x-corral-model"]) == (200, "v2")
    assert '"model":"v2"' in reply.text and first not in reply.text and not routed.mock.requests
    assert metric(routed, "corral_fallbacks_total") == before + 2


def test_a_full_model_passes_live_requests_on_and_keeps_jobs(stack):
    profile = models.profile(models.SMOL)
    stack.add("spare", profile)
    engine = stack.add("full", profile, max_waiting=1)
    stack.apply(routes={"prod": {"to": "full", "fallback": ["spare"]}})
    stack.model, engine.is_paused, engine.reports_running = "prod", True, False
    with ThreadPoolExecutor(4) as pool:
        asked = [pool.submit(ask, stack) for _ in range(4)]
        assert next(as_completed(asked)).result().json()["model"] == "spare"
        batch = start_batch(stack.client, lines_of([chat_body("prod")] * 8))
        batch_when(stack.client, batch, lambda now: now.status == "in_progress")
        wait_until(lambda: "is full" in stack.http.get(f"/v1/batches/{batch.id}").text)
        engine.is_paused = False
    results = results_in(stack.client, batch_when(stack.client, batch).output_file_id)
    assert {each["response"]["body"]["model"] for each in results} == {"full"}


def test_a_worker_that_dies_before_the_first_token_is_not_waited_for(stack):
    stack.add("spare", models.profile(models.SMOL))
    stack.add("dying", models.profile(models.SMOL)).die_after = 0
    stack.apply(routes={"prod": {"to": "dying", "fallback": ["spare"]}})
    stack.model = "prod"
    assert (
        stack.http.post(
            "/v1/completions", json={"model": "prod", "prompt": "Hi"}, timeout=20
        ).json()["model"]
        == "spare"
    )


def test_an_answer_that_has_begun_never_changes_its_model(routed, stream):
    routed.route(prod={"to": "smol", "fallback": ["v2"]})
    routed.engines["smol"].fail_after = 1
    submitted = len(routed.engines["v2"].submits)
    assert "It failed, as scripted" in ask(client(routed), stream=stream).text
    assert len(routed.engines["v2"].submits) == submitted


def test_a_stream_that_has_sent_keep_alives_names_its_fallback(routed):
    routed.route(prod={"to": "smol", "fallback": ["v2"]})
    engine = routed.engines["smol"]
    engine.is_paused, engine.failure = True, "It broke."
    sdk = anthropic.Anthropic(base_url=routed.url, api_key="of-prod", max_retries=0)
    with sdk.messages.stream(model="prod", messages=[user("Hi")], max_tokens=9) as stream:
        assert "x-corral-model" not in stream.response.headers
        engine.is_paused = False
        message = stream.get_final_message()
    assert (message.model, message.content[0].text) == ("v2", "Hello there")


def test_a_bad_request_is_not_passed_on_and_the_first_error_is_the_last_word(routed):
    routed.route(prod={"to": "short", "fallback": ["hosted"]})
    api = client(routed)
    assert ask(api, logit_bias={"999999": 1}).status_code == 400 and not routed.mock.requests
    assert ask(api, LONG).json()["model"] == "hosted"
    # The provider cannot honour the first of these, and fails at the second.
    routed.mock.will(Refusal(500, {}))
    for fields in ({"guided_regex": "a+"}, {}):
        assert ask(api, LONG, **fields).json()["error"]["code"] == "context_length_exceeded"
    assert len(routed.mock.requests) == 2


def test_prompts_leave_only_for_those_who_name_the_provider_or_a_route_to_it(routed):
    routed.route(
        prod={"to": "absent", "fallback": ["hosted"]}, half={"to": {"hosted": 99, "v2": 1}}
    )
    everything = client(routed, "all")
    assert ask(everything).status_code == 503
    assert {ask(everything, str(n), model="half").json()["model"] for n in range(5)} == {"v2"}
    for key in ("all", "unused", "of-prod"):
        assert ask(client(routed, key, "hosted")).status_code == 403
    assert "hosted" not in everything.http.get("/v1/models").text and not routed.mock.requests
    assert [ask(client(routed, key)).json()["model"] for key in ("of-prod", "both")] == [
        "hosted"
    ] * 2


def test_a_background_response_follows_a_route_and_pays_for_its_model(routed):
    routed.route(prod={"to": "smol", "fallback": ["hosted", "v2"]})
    routed.engines["smol"].failure = "It broke."
    api = client(routed)

    def requests_to_v2():
        rows = api.http.get("/usage?by=model").json()["rows"]
        return sum(row["requests"] for row in rows if row["model"] == "v2")

    before = requests_to_v2()
    made = api.client.responses.create(model="prod", input="Hi", background=True)
    wait_until(lambda: api.client.responses.retrieve(made.id).status == "completed")
    assert api.client.responses.retrieve(made.id).model == "v2" and not routed.mock.requests
    assert requests_to_v2() == before + 1


def test_a_request_waits_for_the_profile_of_a_model_that_has_just_come(monkeypatch):
    fetch, is_fetching = ControllerClient.profile, threading.Event()

    async def fetch_slowly(client, revision):
        is_fetching.set()
        await asyncio.sleep(0.5)
        return await fetch(client, revision)

    monkeypatch.setattr(ControllerClient, "profile", fetch_slowly)
    with Stack() as api, ThreadPoolExecutor() as pool:
        api.add("new", models.profile(models.SMOL), wait=False)
        assert is_fetching.wait(30)
        counted = pool.submit(api.ok, "/tokenize", messages=[user("Hi")])
        assert api.chat().usage.prompt_tokens == counted.result()["count"]
