"""Routes and providers with real processes: rolling out, failing over, and real servers."""

import contextlib
import itertools
import json
import shutil
import signal
import threading
from collections import Counter

import anthropic
import pytest

from harness.api import Api
from harness.cluster import Cluster, ready
from harness.policies import publish
from harness.processes import run, wait_until
from harness.servers import llama_server, vllm_serve
from tests.support import models
from tests.support.dialogues import user
from tests.support.fleets import ON_DEMAND
from tests.support.forks import Forked
from tests.support.providers import MockProvider
from tests.support.scripted import Stack
from tests.support.serving import served_file
from tests.support.tiers import repeats

pytestmark = pytest.mark.slow

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
CITY["additionalProperties"] = False


@contextlib.contextmanager
def new_conversations(url, clients=3):
    """Yield a list that grows by the model that answered, or the error, of each stream."""
    answered, done, numbers = [], threading.Event(), itertools.count()

    def keep_asking():
        api = Api(url, "prod")
        while not done.is_set():
            try:
                chunks = list(api.chat(f"Say {next(numbers)}.", stream=True, max_tokens=2))
                answered.append(chunks[-1].choices[0].finish_reason and chunks[-1].model)
            except Exception as error:
                answered.append(repr(error))

    threads = [threading.Thread(target=keep_asking) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield answered
    finally:
        done.set()
        for thread in threads:
            thread.join()


def wait_for_only(answered, model, in_a_row=20):
    start = len(answered)
    wait_until(lambda: answered[start:][-in_a_row:] == [model] * in_a_row, 200)


@pytest.mark.parametrize("engine", ["synthetic", *repeats("hf")])
def test_a_rollout_and_its_rollback_fail_no_request_and_restart_nothing(tmp_path, engine):
    v1 = {"model": models.SMOL, "name": "v1", "engine": engine}
    v2 = {"model": models.GRANITE, "name": "v2", "engine": engine}
    with (
        served_file(tmp_path, v1, routes={"prod": {"to": "v1"}}) as api,
        new_conversations(api.url) as answered,
    ):

        def save(*sections, **weights):
            assert "Applied" in api.save(*sections, routes={"prod": {"to": weights}})

        wait_for_only(answered, "v1", 1)
        save(v1, v2, v1=90, v2=10)  # The route has to wait for the model of the same save.
        workers, start = api.worker_ids("v1") | api.worker_ids("v2"), len(answered)
        wait_until(lambda: "v2" in answered[start:] and len(answered) > start + 60, 200)
        assert Counter(answered[start:]).most_common(1)[0][0] == "v1"
        assert "to v1 90%, v2 10%" in run("status", f"--url={api.url}", "--api-key=unused").stdout
        save(v1, v2, v2=100)
        wait_for_only(answered, "v2")
        save(v1, v2, v1=100, v2=0)
        wait_for_only(answered, "v1")
        assert {each["id"] for each in api.all_workers()} == workers

        save(v2 | {"name": "v3"}, v3=1)  # One save replaces all that the route had.
        wait_for_only(answered, "v3")
    assert set(answered) == {"v1", "v2", "v3"}


def test_a_file_of_providers_alone_is_served_and_a_bad_route_is_refused(tmp_path):
    with MockProvider() as mock:
        hosted = {"name": "m", "provider": {"url": mock.url, "model": "large-5"}}
        with served_file(tmp_path, hosted) as api:
            assert api.say() == ("From afar", "stop") and api.http.get("/ready").is_success
            embedder = {"model": models.MINILM, "name": "own", "replicas": ON_DEMAND}
            routes = {"embed": {"to": "own", "fallback": ["m"]}}
            assert "whose vectors differ" in api.save(hosted, embedder, routes=routes)
            keyed = hosted | {"provider": hosted["provider"] | {"key": "env:NOT_SET"}}
            assert "NOT_SET, which is not set" in api.save(keyed)
            assert api.names() == ["m"] and api.say()[0] == "From afar"


def test_requests_go_to_a_provider_while_every_worker_is_dead():
    with MockProvider() as mock, Cluster(program=Forked) as cluster:
        api = cluster.gateway()
        workers = ready(api, cluster.worker(), cluster.worker())
        hosted = {"hosted": {"provider": {"url": mock.url, "model": "large-5"}}}
        publish(cluster.urls[0], hosted=hosted, routes={"prod": {"to": "m", "fallback": "hosted"}})
        wait_until(lambda: api.http.get("/v1/models/prod").is_success)
        api.model = "prod"
        assert api.chat(max_tokens=1).model == "m"
        for worker in workers.values():
            worker.stop(signal.SIGKILL)
        with new_conversations(api.url) as answered:
            wait_for_only(answered, "hosted")
            cluster.worker()
            wait_for_only(answered, "m")
        assert set(answered) == {"hosted", "m"}


def real_server(name):
    if name == "vllm":
        return vllm_serve(models.GRANITE, "--enable-auto-tool-choice", "--tool-call-parser=hermes")
    return llama_server(models.SMOL, "--jinja", slots=2)


@pytest.mark.full
@pytest.mark.parametrize("name", ["vllm", *(["llama"] if shutil.which("llama-server") else [])])
def test_a_real_server_as_a_provider_gives_what_it_gives_directly(name):
    question = [user("Name the capital of Norway.")]
    with real_server(name) as server, Stack() as api:
        api.apply(hosted={"m": {"provider": {"url": f"{server.url}/v1", "model": server.model}}})
        api.model = "m"
        asked = {"temperature": 0, "max_tokens": 12}
        server.chat(question, **asked)  # All further requests then find the prompt cached.
        direct = server.chat(question, **asked)
        text, usage = direct.choices[0].message.content, direct.usage
        counts = usage.prompt_tokens, usage.completion_tokens
        assert api.say(question, **asked) == api.say(question, stream=True, **asked)
        through = api.chat(question, **asked)
        assert through.choices[0].message.content == text
        assert (through.usage.prompt_tokens, through.usage.completion_tokens) == counts

        sdk = anthropic.Anthropic(base_url=api.url, api_key="unused", max_retries=0)
        fields = {"model": "m", "messages": question, "max_tokens": 12}
        with sdk.messages.stream(**fields, extra_body={"temperature": 0}) as stream:
            message = stream.get_final_message()
        assert message.content[0].text == text
        assert (message.usage.input_tokens, message.usage.output_tokens) == counts
        made = api.client.responses.create(
            model="m", input=question, temperature=0, max_output_tokens=12
        )
        assert made.output_text == text

        form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        assert json.loads(api.say(question, response_format=form, max_tokens=60)[0])["city"]
        error = api.refusal("/v1/chat/completions", messages=[user("word " * 5000)])
        assert error["code"] == "context_length_exceeded"

        if name == "vllm":
            tool = {"name": "weather", "description": "A city's weather.", "input_schema": CITY}
            fields = {
                "model": "m",
                "messages": [user("How is the weather in Oslo?")],
                "tools": [tool],
            }
            with sdk.messages.stream(
                **fields, max_tokens=80, extra_body={"temperature": 0}
            ) as stream:
                called = stream.get_final_message()
            assert (called.stop_reason, called.content[-1].input) == ("tool_use", {"city": "Oslo"})
            result = {
                "type": "tool_result",
                "tool_use_id": called.content[-1].id,
                "content": "Hail",
            }
            fields["messages"] += [{"role": "assistant", "content": called.content}, user([result])]
            last = sdk.messages.create(**fields, max_tokens=40, extra_body={"temperature": 0})
            assert "hail" in last.content[0].text.lower()

            with api.chat("Tell a long story.", stream=True, max_tokens=3000) as chunks:
                next(chunks)
            idle = f'vllm:num_requests_running{{engine="0",model_name="{server.model}"}} 0'
            wait_until(lambda: idle in server.http.get("/metrics").text, 20)
