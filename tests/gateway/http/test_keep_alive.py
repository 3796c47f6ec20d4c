"""A stream that has nothing to say yet still shows that it is alive."""

import json
import re
import threading

import anthropic
import pytest

from corral.settings import GatewaySettings
from harness.processes import wait_until
from tests.support import models
from tests.support.dialogues import TOOL, json_format, user
from tests.support.openai_spec import check
from tests.support.scripted import Stack

ROUTES = {
    "/v1/chat/completions": ({"messages": [user("Hi")]}, ": keep-alive"),
    "/v1/completions": ({"prompt": "Hi"}, ": keep-alive"),
    "/v1/responses": ({"input": "Hi"}, "event: response.in_progress"),
    "/v1/messages": ({"messages": [user("Hi")]}, "event: ping"),
}


@pytest.fixture(scope="module")
def _api():
    with Stack(GatewaySettings(keep_alive_seconds=0.02)) as stack:
        stack.add("smol", models.profile(models.SMOL))
        yield stack


@pytest.fixture
def api(_api):
    _api.engine.reset()
    return _api


def lines_around_a_stall(api, path, go_on, **fields):
    """Read three keep-alives, call `go_on`, and return all the stream's lines."""
    body, keep_alive = ROUTES[path]
    lines = []
    with api.http.stream("POST", path, json={"stream": True, **body, **fields}) as reply:
        assert reply.status_code == 200
        for line in reply.iter_lines():
            lines.append(line)
            if line == keep_alive and lines.count(keep_alive) == 3:
                go_on()
    assert lines.count(keep_alive) >= 3
    return lines


def data_of(lines):
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


@pytest.mark.parametrize("tokens_before", [0, 1])
@pytest.mark.parametrize("path", ROUTES)
def test_keep_alives_come_before_the_first_token_and_between_tokens(api, path, tokens_before):
    api.engine.stall_after = tokens_before
    events = data_of(lines_around_a_stall(api, path, api.engine.reset))
    assert re.search('"Hello.* there"', json.dumps(events))
    if path == "/v1/responses":
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        for event in [*events[:4], *events[-9:]]:
            check("ResponseStreamEvent", event)


def test_keep_alives_come_while_a_worker_is_asked_whether_the_model_wants_to_call(api):
    api.engine.stall_after = 0
    fields = {"tools": [TOOL], "response_format": json_format({"type": "string"})}
    lines = lines_around_a_stall(api, "/v1/chat/completions", api.engine.reset, **fields)
    assert lines[-2] == "data: [DONE]"


def test_real_clients_pass_over_them(api):
    api.engine.interval = 0.1
    assert api.say(stream=True) == ("Hello there", "stop")
    with api.client.responses.stream(model="smol", input="Hi") as events:
        assert events.get_final_response().output_text == "Hello there"
    client = anthropic.Anthropic(base_url=api.url, api_key="unused", max_retries=0)
    with client.messages.stream(model="smol", max_tokens=9, messages=[user("Hi")]) as events:
        assert events.get_final_text() == "Hello there"


@pytest.mark.parametrize("path", ROUTES)
def test_a_refusal_after_the_headers_is_an_event_and_is_counted_with_its_status(api, path):
    api.engine.stall_after = 0
    lines = lines_around_a_stall(api, path, lambda: setattr(api.engine, "fail_after", 0))
    assert "It failed, as scripted." in json.dumps(data_of(lines)[-1])
    counted = f'corral_requests_total{{route="{path}",status="502"}} 1.0'
    assert wait_until(lambda: counted in api.http.get("/metrics").text)


@pytest.mark.parametrize("path", ROUTES)
def test_a_quick_refusal_keeps_its_status(scripted, path):
    scripted.engine.fail_after = 0
    assert scripted.post(path, stream=True, **ROUTES[path][0]).status_code == 502


def test_a_client_that_leaves_while_it_waits_frees_the_worker(api):
    api.engine.stall_after = 0
    with api.http.stream("POST", "/v1/completions", json={"prompt": "Hi", "stream": True}):
        wait_until(lambda: api.load() == (1, 0))
    assert wait_until(lambda: api.engine.submits[-1].id in api.engine.cancelled)


def test_without_keep_alives_the_headers_wait_for_the_first_token():
    with Stack(GatewaySettings(keep_alive_seconds=0)) as api:
        engine = api.add("smol", models.profile(models.SMOL))
        engine.stall_after = 0
        threading.Timer(0.3, setattr, [engine, "fail_after", 0]).start()
        assert api.post("/v1/completions", prompt="Hi", stream=True).status_code == 502
