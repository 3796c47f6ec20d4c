"""The cluster token, TLS, metrics, logs, and the limits on a request."""

import json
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
from corral.controller.backends import MemoryBackend
from corral.controller.store import Store
from corral.protocol.wire import LINK_PATH
from harness.api import Api
from harness.cluster import Cluster, metric, ready, recited
from harness.processes import Process, wait_until
from tests.support import models
from tests.support.dialogues import user
from tests.support.routes import routes_of
from tests.support.tiers import repeats

CHAT = "/v1/chat/completions"
HI = [user("Hi")]


@pytest.mark.slow
def test_tls_and_the_token_guard_every_cluster_route_and_logs_hold_no_secret(tmp_path, monkeypatch):
    # Before the authority changes, because the hub's client keeps the one that it first saw.
    model = models.checkpoint(models.SMOL).folder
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
        worker = cluster.worker("--token-interval=0", model=model)
        ready(api, worker)
        assert api.url.startswith("https://") and api.say("marzipan", max_tokens=5)[0] == recited(5)
        refused = api.post(CHAT, messages=HI, temperature="marzipan")

        for method, path in routes_of(create_controller(Store(MemoryBackend()))):
            assert httpx.request(method, cluster.urls[0] + path).status_code == 401
        snapshot = httpx.get(
            f"{cluster.urls[0]}/v2/snapshot", headers={"authorization": "Bearer token-marzipan"}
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
@pytest.mark.parametrize("examples", [10, *repeats(40)])
def test_schemathesis_finds_no_server_error(stack, examples):
    for name in ("smol", "rival"):  # The arena is unavailable with fewer.
        engine = stack.add(name, models.profile(models.SMOL))
        engine.script *= 3000  # For requests that ignore the stop ids.
        engine.length_cap = 5
    schema = schemathesis.openapi.from_url(f"{stack.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 10
    for operation in operations:
        modes = (
            list(schemathesis.GenerationMode)
            if operation.body
            else [schemathesis.GenerationMode.POSITIVE]
        )

        @settings(max_examples=examples)
        @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
        def check(case):
            if isinstance(case.body, dict):
                case.body["model"] = "smol"
            response = case.call()
            assert response.status_code < 500, response.text

        check()
