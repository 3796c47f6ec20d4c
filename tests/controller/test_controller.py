import signal

import httpx
import pytest
from msgspec.structs import replace
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from corral.controller import registry
from corral.errors import RevisionConflict
from corral.protocol.membership import ModelInfo, Report, WorkerInfo
from corral.protocol.wire import LINK_PATH, Adapter
from corral.workers.engines.remote import discovery
from harness.api import Api
from harness.processes import Process, free_port, run, wait_until
from tests.support import models
from tests.support.forks import Forked

OLD = WorkerInfo(
    "a", "http://a", ("m",), "hf", "ready", "r1", {"weights": "1", "config.json": "c"}, 0, 100
)
NEW = replace(
    OLD,
    id="b",
    url="http://b",
    state="loading",
    revision="r2",
    sources={"weights": "2", "config.json": "c"},
)


def test_another_revision_is_refused_with_the_difference():
    with pytest.raises(
        RevisionConflict, match=r"differs in weights \(2 here, 1 there\)\. .*--generation 1"
    ):
        registry.check_admission(NEW, [OLD])


def test_a_quantized_server_joins_no_pool_of_whole_weights():
    listing = {"meta": {"size": 600, "n_params": 1000}}
    rounded = replace(OLD, id="b", engine="remote", quantization=discovery._quantization(listing))
    registry.check_admission(replace(OLD, state="loading"), [rounded])
    with pytest.raises(RevisionConflict, match=r"whole weights, and this worker has 4\.8 bits"):
        registry.check_admission(rounded, [OLD])
    assert discovery._quantization({"meta": {"size": 2000, "n_params": 1000}}) == ""


def test_a_name_passes_to_a_higher_generation_only_once_it_is_ready():
    successor = replace(NEW, generation=1)
    registry.check_admission(successor, [OLD])
    assert registry.names_to_claim(successor, [OLD], [], now=0) == []
    (model,) = registry.names_to_claim(replace(successor, state="ready"), [OLD], [], now=0)
    assert model.revision == "r2"


def test_an_adapters_name_stands_for_one_adapter_of_one_model():
    tuned = replace(OLD, adapters=(Adapter("acme", "/a", "d1"),))
    base, acme = registry.names_to_claim(tuned, [], [], now=0)
    assert (base.adapter, acme.name, acme.base, acme.adapter.digest) == (None, "acme", "m", "d1")
    registry.check_admission(replace(OLD, id="b", adapters=(Adapter("acme", "/b", "d1"),)), [tuned])
    for other in ({"adapters": (Adapter("acme", "/a", "d2"),)}, {"names": ("acme",)}):
        with pytest.raises(RevisionConflict, match="acme is already served as another adapter"):
            registry.check_admission(replace(OLD, id="b", **other), [tuned])


def test_a_declared_name_comes_before_a_stored_or_forgotten_one_and_waiting_adds_up():
    stored, declared = ModelInfo("m", "r1", 9, 0), ModelInfo("m", "r2", 9, 0, on_demand=True)
    reports = [Report("d", [declared]), Report("g", [], {"m": 1}), Report("h", [], {"m": 2})]
    snapshot = registry.take_snapshot([stored], [], ["m"], reports)
    assert (snapshot.models, snapshot.forgotten, snapshot.waiting) == ([declared], [], {"m": 3})


def test_a_name_is_stored_only_once_a_worker_is_ready_under_it():
    assert registry.names_to_claim(NEW, [], [], now=0) == []
    (listed,) = registry.take_snapshot([], [NEW], []).models
    assert (listed.name, listed.provisional) == ("m", True)


def test_a_refused_worker_ends_and_the_live_one_goes_on(stack):
    stack.add("smol", models.profile(models.SMOL))
    other = stack.add("smol", models.profile(models.SMOL, "chatml"), wait=False)
    assert "--chat-template" in str(
        other.life.exception(60).subgroup(RevisionConflict).exceptions[0].exceptions[0]
    )
    assert stack.say() == ("Hello there", "stop")


def test_without_a_token_browsers_and_networks_are_kept_out(stack):
    snapshot = f"{stack.controller}/v2/snapshot"
    stack.add("smol", models.profile(models.SMOL))
    (worker,) = httpx.get(snapshot).json()["workers"]
    assert httpx.get(snapshot, headers={"origin": "http://page.example"}).status_code == 403
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws{worker['url'][4:]}{LINK_PATH}/{worker['id']}", origin="http://page.example")
    result = run("controller", "--host=0.0.0.0", "--port=0")
    assert result.returncode == 2 and "CORRAL_CLUSTER_TOKEN" in result.stderr


def test_a_process_of_an_older_release_is_told_to_upgrade(stack):
    for method, path in [("GET", "/v1/snapshot"), ("PUT", "/v1/workers/w-1")]:
        reply = httpx.request(method, stack.controller + path)
        assert reply.status_code == 403 and "Upgrade this process" in reply.text


@pytest.mark.slow
def test_parts_start_in_any_order_and_outlive_the_controller(tiny):
    port, env = free_port(), {"CORRAL_CLUSTER_TOKEN": "secret"}
    controller = f"--controller=http://127.0.0.1:{port}"
    with (
        Process("worker", tiny, "--name=tiny", controller, env=env, program=Forked) as worker,
        Process("gateway", "--port=0", controller, env=env) as gateway,
    ):
        api = Api(gateway.wait_for(r"listens at (\S+)/v1")[1], "tiny")
        worker.wait_for("will keep trying")
        assert api.refusal("/v1/completions", 503, prompt="Hi")
        with Process("controller", f"--port={port}", env=env) as first:
            wait_until(api.workers)
            before = api.say(max_tokens=5)
            assert httpx.get(f"http://127.0.0.1:{port}/v2/snapshot").status_code == 401
            assert "missing or wrong" in run("gateway", "--port=0", controller).stderr
            first.stop(signal.SIGKILL)
        assert api.say(max_tokens=5) == before
        with (
            Process("controller", f"--port={port}", env=env),
            Process("gateway", "--port=0", controller, env=env) as later,
        ):
            newcomer = Api(later.wait_for(r"listens at (\S+)/v1")[1], "tiny")
            wait_until(newcomer.workers)
            assert newcomer.say(max_tokens=5) == api.say(max_tokens=5) == before
        assert worker.output.count("Loading") == 1


@pytest.mark.slow
def test_a_dead_worker_is_passed_over_then_forgotten_and_its_successor_is_listed_once(stack, tiny):
    command = [
        "worker",
        "--model-path",
        tiny,
        "--model-names=tiny,alias",
        "--controller-address",
        stack.controller,
    ]
    fixed_port, stack.model = f"--worker-address=localhost:{free_port()}", "alias"

    def listed():
        return len(stack.http.get("/status").json()["workers"])

    with Process(*command, fixed_port, program=Forked) as victim, Process(*command, program=Forked):
        wait_until(lambda: len(stack.workers()) == 2)
        victim.stop(signal.SIGKILL)
        assert len({stack.say(max_tokens=3) for _ in range(10)}) == 1
        wait_until(lambda: listed() == 1)
        with Process(*command, fixed_port, program=Forked):
            wait_until(lambda: len(stack.workers()) == 2)
            assert listed() == 2
    assert "no ready worker" in stack.refusal("/v1/completions", 503, prompt="Hi")["message"]
