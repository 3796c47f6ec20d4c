"""Keys, quotas, the cluster token, TLS, metrics and logs."""

import json
import re
import resource
import signal
import ssl

import httpx
import psutil
import pytest
import schemathesis
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from corral.controller.app import create_app as create_controller
from corral.controller.store import MemoryStore
from corral.gateway.accounts.key_file import KeyFile, add_key
from corral.gateway.accounts.keys import digest
from corral.gateway.app import create_app
from corral.gateway.generation.services import Services
from corral.protocol.wire import LINK_PATH
from corral.settings import GatewaySettings
from harness.api import Api
from harness.cluster import Cluster, metric, ready, recited
from harness.processes import Process, run, wait_until
from tests.support import models
from tests.support.dialogues import user
from tests.support.forks import Forked
from tests.support.scripted import Stack

CHAT = "/v1/chat/completions"
HI = [user("Hi")]


def new_key(path, name, *flags):
    return run("key", name, "--keys", path, *flags).stdout.strip()


def routes_of(app):
    return [
        (method, re.sub(r"\{.*\}", "x", route.path))
        for route in app.routes
        for method in route.methods
    ]


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.yaml"
    path.write_text("version: 1\nkeys: []\n")
    with Stack(GatewaySettings(api_key=["unused"], keys=str(path))) as stack:
        for name in ("secret", "smol"):
            stack.add(name, models.profile(models.SMOL))

        def holder(name, *flags):
            api = Api(stack.url, "smol", new_key(path, name, *flags))
            wait_until(lambda: api.http.get("/status").is_success)
            return api

        stack.holder, stack.key_file = holder, path
        yield stack


def test_every_gateway_route_needs_a_key_except_health_and_ready(locked):
    routes = routes_of(create_app(Services(GatewaySettings())))
    assert len(routes) > 15
    for method, path in routes:
        statuses = [
            httpx.request(method, locked.url + path, headers=headers).status_code
            for headers in (
                {},
                {"authorization": "Bearer wrong"},
                {"authorization": "bearer unused"},
                {"x-api-key": "unused"},
            )
        ]
        assert [status == 401 for status in statuses] == [path not in ("/health", "/ready")] * 2 + [
            False
        ] * 2, path


def test_a_key_sees_and_uses_only_its_models(locked):
    ann = locked.holder("ann", "--model=smol")
    assert ann.say() == ("Hello there", "stop")
    for path, body in [
        (CHAT, {"messages": HI}),
        ("/tokenize", {"prompt": "a"}),
        ("/api/v1/token_check", {"prompts": [{"model": "secret", "prompt": "a"}]}),
    ]:
        assert ann.refusal(path, 403, model="secret", **body)["code"] == "model_not_allowed"
    shown = [ann.http.get(path).text for path in ("/v1/models", "/status", "/metrics")]
    assert not any(
        "secret" in text for text in [*shown, ann.post(CHAT, model="x", messages=HI).text]
    )


def test_quotas_refuse_with_the_time_to_wait_but_leave_counting_free(locked):
    bob, cat = locked.holder("bob", "--requests=2/hour"), locked.holder("cat", "--tokens=50/day")
    for api, unit in ((bob, "requests"), (cat, "tokens")):
        assert [
            api.post(CHAT, messages=HI, stream=stream).status_code for stream in (True, False)
        ] == [200, 200]
        refused = api.post(CHAT, messages=HI)
        assert (
            refused.status_code == 429
            and unit in refused.text
            and int(refused.headers["retry-after"]) > 3000
        )
        assert api.ok("/tokenize", prompt="Hi")["count"] == 1


def test_a_client_that_leaves_before_its_first_token_pays_for_its_prompt(locked):
    eve, engine = locked.holder("eve", "--tokens=10/day"), locked.engine
    engine.stall_after = 0
    with pytest.raises(httpx.ReadTimeout):
        eve.http.post(CHAT, json={"model": "smol", "messages": HI}, timeout=2)
    wait_until(lambda: engine.submits and engine.submits[-1].id in engine.cancelled)
    engine.reset()
    assert eve.refusal(CHAT, 429, messages=HI)["code"] == "rate_limit_exceeded"


def test_the_key_file_holds_hashes_and_is_read_again_unless_it_is_broken(locked):
    path = locked.key_file
    before = "# The team's keys\n" + path.read_text()
    path.write_text(before)
    dan = locked.holder("dan")
    assert dan.client.api_key not in path.read_text()
    for broken in ("keys: [", "version: 2\nkeys: []"):
        path.write_text(broken)
        assert "not" in run("gateway", "--port=0", "--keys", path).stderr
        assert dan.say()[1] == "stop"
    path.write_text("version: 1\nkeys:\n")
    assert wait_until(lambda: dan.http.get("/status").status_code == 401)


def test_adding_a_key_keeps_the_files_comments(tmp_path):
    path = tmp_path / "keys.yaml"
    new_key(path, "ann")
    path.write_text(f"# Ours\n{path.read_text()}")
    new_key(path, "bob")
    assert path.read_text().startswith("# Ours") and "bob" in path.read_text()
    assert "same name" in run("key", "bob", "--keys", path).stderr


ANN = f"name: ann, sha256: '{'1' * 64}'"


@pytest.mark.parametrize(
    "text",
    [
        "version: 1  # Ours\nkeys: []\n",
        "version: 1\nkeys:  # Ours\n",
        "# Ours\nversion: 1",
        f"version: 1\nkeys:\n      - {{{ANN}}}  # Ours\n",
        f"keys:\n  - {{{ANN}}}\n# Ours\nversion: 1\n",
        f"version: 1\r\nkeys: [{{{ANN}}}]  # Ours\r\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_is_added_to_any_layout_and_its_name_stays_text(tmp_path, text, encoding):
    path, names = tmp_path / "keys.yaml", ["no", "010", "1e3"]
    path.write_bytes(text.encode(encoding))
    for name in names:
        add_key(path, {"name": name, "sha256": digest(name), "models": ["on"]})
    keys = KeyFile.read(path).keys
    assert [key.name for key in keys] == ["ann"] * ("ann" in text) + names
    assert keys[-1].models == ["on"] and "# Ours" in path.read_text()


@pytest.mark.slow
def test_gateways_share_quotas_through_redis_and_keep_their_own_without_it(tmp_path):
    path = tmp_path / "keys.yaml"
    key = new_key(path, "ann", "--requests=3/hour")
    with Cluster(redis=True, program=Forked) as cluster:
        first, second = (cluster.gateway(f"--keys={path}", key=key) for _ in range(2))
        worker = cluster.worker("--token-interval=0")
        ready(first, worker), ready(second, worker)

        def statuses(*apis):
            return [api.post(CHAT, messages=HI, max_tokens=1).status_code for api in apis]

        assert statuses(first, first, second, second) == [200, 200, 200, 429]
        cluster.redis.stop(signal.SIGKILL)
        assert statuses(first, first) == [200, 429]


@pytest.mark.slow
def test_tls_and_the_token_guard_every_cluster_route_and_logs_hold_no_secret(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "server.pem"
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("CORRAL_TLS_CERT", str(tmp_path / "server.pem"))
    monkeypatch.setenv("CORRAL_CLUSTER_TOKEN", "token-marzipan")
    with Cluster() as cluster:
        cluster.urls = [url.replace("http", "https") for url in cluster.urls]
        api = cluster.gateway("--api-key=key-marzipan", "--log-format=json", key="key-marzipan")
        worker = cluster.worker("--token-interval=0", model=models.checkpoint(models.SMOL).folder)
        ready(api, worker)
        assert api.url.startswith("https://") and api.say("marzipan", max_tokens=5)[0] == recited(5)
        refused = api.post(CHAT, messages=HI, temperature="marzipan")

        for method, path in routes_of(create_controller(MemoryStore())):
            assert httpx.request(method, cluster.urls[0] + path).status_code == 401
        snapshot = httpx.get(
            f"{cluster.urls[0]}/v1/snapshot", headers={"authorization": "Bearer token-marzipan"}
        )
        (listed,) = snapshot.json()["workers"]
        with pytest.raises(InvalidStatus, match="403"):
            connect(
                f"ws{listed['url'][4:]}{LINK_PATH}/{listed['id']}", ssl=ssl.create_default_context()
            )

        logged = json.loads(api.process.wait_for(rf".*{refused.headers['x-request-id']}.*")[0])
        assert (logged["route"], logged["status"], logged["key"], logged["error"]) == (
            CHAT,
            400,
            "key-1",
            "invalid_request",
        )
        assert not any(
            "marzipan" in process.output
            for process in (api.process, worker, cluster.controllers[0])
        )


def test_metrics_count_what_happened_under_bounded_labels(stack):
    stack.add("smol", models.profile(models.SMOL))
    usage = stack.chat().usage
    for number in range(3):
        stack.post(CHAT, model=f"stray{number}", messages=HI)
        stack.http.get(f"/stray{number}")
    text = stack.http.get("/metrics").text
    assert "stray" not in text
    for line in (
        f'corral_requests_total{{route="{CHAT}",status="200"}} 1.0',
        'corral_errors_total{code="model_not_found"} 3.0',
        f'corral_tokens_total{{kind="prompt",model="smol"}} {usage.prompt_tokens}.0',
        'corral_tokens_total{kind="completion",model="smol"} 3.0',
        'corral_time_to_first_token_seconds_count{model="smol"} 1.0',
        'corral_waiting{model="smol"} 0.0',
        "corral_resumes_total 0.0",
    ):
        assert line in text


@pytest.mark.slow
def test_several_gateway_processes_share_a_port_add_up_their_metrics_and_end_together():
    with Cluster() as cluster:
        api = cluster.gateway("--processes=2")
        family = psutil.Process(api.process.popen.pid).children()
        assert len(family) == 1
        for _ in range(20):
            assert httpx.get(f"{api.url}/nothing").status_code == 404
        assert wait_until(lambda: metric(api, "corral_errors_total") == 20)
        api.process.stop(signal.SIGKILL)
        assert (
            not psutil.wait_procs(family, timeout=20)[1]
            or family[0].status() == psutil.STATUS_ZOMBIE
        )


@pytest.mark.slow
def test_each_limit_refuses_under_a_memory_cap(stack):
    stack.add("smol", models.profile(models.SMOL))
    with Process(
        "gateway", "--port=0", "--controller", stack.controller, env={"MALLOC_ARENA_MAX": "2"}
    ) as process:
        api = Api(process.wait_for(r"listens at (\S+)/v1")[1], "smol")
        wait_until(api.workers)
        resource.prlimit(process.popen.pid, resource.RLIMIT_DATA, (2**30, 2**30))
        many = ["a"] * 2_000_000
        for path, body, flag in [
            (CHAT, {"messages": [user("a" * 2**25)]}, "max-body-bytes"),
            (CHAT, {"messages": HI, "x": json.loads("[" * 200 + "]" * 200)}, "max-nesting"),
            (CHAT, {"messages": HI * 150_000}, "max-inputs"),
            (CHAT, {"messages": [user([{}] * 3_000_000)]}, "max-values"),
            ("/tokenlen", {"inputs": many}, "max-inputs"),
            ("/v1/completions", {"prompt": many}, "max-inputs"),
            (CHAT, {"messages": HI, "n": 10**9}, "max-n"),
            (CHAT, {"messages": HI, "logprobs": True, "top_logprobs": 10**9}, "max-top-logprobs"),
            (CHAT, {"messages": HI, "stop": many}, "max-stop-strings"),
            (CHAT, {"messages": HI, "guided_choice": many}, "max-constraint-options"),
            ("/v1/choose", {"prompt": "a", "options": many}, "max-choose-options"),
            (CHAT, {"messages": HI, "guided_regex": "a" * 2**24}, "max-grammar-bytes"),
        ]:
            assert f"--{flag}" in api.post(path, **body).json()["error"]["message"]
        assert api.say() == ("Hello there", "stop")


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(scripted):
    scripted.engine.script = scripted.engine.script * 3000  # For requests that ignore the stop ids.
    scripted.engine.length_cap = 5
    schema = schemathesis.openapi.from_url(f"{scripted.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 10
    for operation in operations:
        modes = (
            list(schemathesis.GenerationMode)
            if operation.body
            else [schemathesis.GenerationMode.POSITIVE]
        )

        @settings(max_examples=40)
        @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
        def check(case):
            if isinstance(case.body, dict):
                case.body["model"] = "smol"
            response = case.call()
            assert response.status_code < 500, response.text

        check()
