"""On a real Ray, of one node or of several. The Makefile runs these alone, and off the network."""

import contextlib
import json
import os
import select
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock

import httpx
import psutil
import pytest
import yaml

from corral.deploy import local_ray
from harness.cluster import recited
from harness.gguf_files import write_gguf
from harness.oidc import OidcProvider, sign_in
from harness.processes import call, free_port, run, wait_until
from tests.released import commits_with, recorded
from tests.support import models
from tests.support.dialogues import HISTORY, TOOL
from tests.support.fleets import (
    ON_DEMAND,
    FleetApi,
    check_scaling_from_zero,
    damaged_model,
    models_of_a_team,
)
from tests.support.gguf_models import HAS_LLAMA_CPP, servers_under
from tests.support.providers import MockProvider

pytestmark = [pytest.mark.slow, pytest.mark.ray]

SYNTHETIC = {"model": models.SMOL, "name": "m", "engine": "synthetic", "cpus": 0.5}
ROLES = ("controller", "gateway", "worker")
FILL_STORE = """
import json, sys, ray
from ray.experimental.internal_kv import _internal_kv_put

address, namespace, entries = json.loads(sys.argv[1])
ray.init(address)
for key, value in entries.items():
    _internal_kv_put(key, value, namespace=namespace)
"""


class Fleet(FleetApi):
    def __init__(self, folder, address=None):
        self.port = free_port()
        super().__init__(f"http://127.0.0.1:{self.port}", "m")
        self.file = folder / "cluster.yaml"
        self.env = {
            "XDG_STATE_HOME": str(folder),
            "RAY_ADDRESS": address or "",
            "TEAM_KEY": "unused",
        }

    def describe(self, *model_sections, **more):
        gateway = {"port": self.port, "api_key": "env:TEAM_KEY"}
        self.file.write_text(
            yaml.safe_dump({"gateway": gateway, "models": list(model_sections), **more})
        )

    def corral(self, *arguments, code=0):
        result = run(*arguments, env=self.env)
        assert result.returncode == code and "Traceback" not in result.stderr, (
            result.stdout + result.stderr
        )
        return result.stdout + result.stderr

    def up(self, *model_sections, code=0):
        self.describe(*model_sections)
        return self.corral("up", self.file, code=code)


def processes(root, role):
    found = []
    for process in root.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[2:5] == ["-m", "corral", role]:
                found.append(process)
    return found


def all_ended(family):
    return all(
        not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in family
    )


@pytest.fixture(scope="module")
def cluster():
    """A head with no CPUs, and two nodes with two declared GPUs each."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as home,
        mock.patch.dict(os.environ, local_ray.private_environment(Path(home))),
    ):
        os.environ["HF_HOME"] = str(models.HF_HOME)
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        cluster.grow = lambda: cluster.add_node(num_cpus=2, num_gpus=2, object_store_memory=10**8)
        cluster.dashboard = free_port()
        try:
            cluster.add_node(
                num_cpus=0,
                object_store_memory=10**8,
                dashboard_port=cluster.dashboard,
                include_dashboard=True,
            )
            cluster.grow(), cluster.grow()
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture(scope="module")
def fleet(cluster, tmp_path_factory):
    return Fleet(tmp_path_factory.mktemp("fleet"), cluster.address)


def test_up_and_down_on_a_ray_of_its_own_leave_no_process_or_port(tmp_path, request):
    fleet = Fleet(tmp_path)
    request.addfinalizer(lambda: fleet.corral("down"))  # Or a failure would leave Ray running.
    # Whatever Ray would send to another host goes here instead.
    proxy = socket.create_server(("127.0.0.1", 0))
    request.addfinalizer(proxy.close)
    address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
    fleet.env |= {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1,localhost"}
    on_demand = SYNTHETIC | {"name": "later", "replicas": ON_DEMAND}
    fleet.describe(SYNTHETIC, on_demand, ui={"port": (ui_port := free_port())})
    assert f"browser: http://127.0.0.1:{ui_port}/" in fleet.corral("up", fleet.file)
    assert "Corral" in httpx.get(f"http://127.0.0.1:{ui_port}/").text
    assert "gateway" in fleet.corral("status", "--address=auto")
    assert fleet.say(max_tokens=5)[0] == recited(5)
    head = psutil.Process(json.loads((tmp_path / "corral/ray.json").read_text())["pid"])
    assert len(processes(head, "worker")) == 1
    assert fleet.text("later") == recited(3)
    family = [head, *head.children(recursive=True)]
    fleet.corral("down")
    assert all_ended(family)
    assert select.select([proxy], [], [], 0)[0] == []
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", fleet.port))


@pytest.mark.full
def test_two_real_replicas_on_two_nodes_and_one_node_removed_under_a_stream(cluster, fleet):
    smol = {"model": models.SMOL, "name": "m", "engine": "hf", "replicas": 2, "cpus": 1.5}
    assert "Corral is ready" in fleet.up(smol)
    assert (
        len({worker.parent().parent().pid for worker in processes(psutil.Process(), "worker")}) == 2
    )
    assert "Paris" in fleet.say("What is the capital of France?", max_tokens=16)[0]
    with_tools = fleet.chat(HISTORY, tools=[TOOL], max_tokens=1).usage.prompt_tokens
    assert with_tools == fleet.ok("/tokenize", messages=HISTORY, tools=[TOOL])["count"]

    before = fleet.worker_ids()
    fleet.up(smol)
    assert fleet.worker_ids() == before

    calm = fleet.say("Write a story.", max_tokens=60, ignore_eos=True)[0]
    streams = [
        fleet.chat("Write a story.", stream=True, max_tokens=60, ignore_eos=True) for _ in range(2)
    ]
    assert {stream.response.headers["x-corral-worker"] for stream in streams} == before
    doomed = processes(psutil.Process(), "worker")
    cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
    assert [
        "".join(chunk.choices[0].delta.content or "" for chunk in stream) for stream in streams
    ] == [calm] * 2
    wait_until(lambda: sum(all_ended([worker]) for worker in doomed) == 1)
    cluster.grow()
    assert wait_until(lambda: len(fleet.worker_ids()) == 2, seconds=180)


@pytest.mark.full
def test_an_update_fails_no_request_and_a_broken_one_leaves_the_old_version_serving(fleet):
    fleet.up(SYNTHETIC)
    old = fleet.worker_ids()
    with fleet.under_load():
        fleet.up(SYNTHETIC | {"chat_template": "chatml"})
        updated = fleet.worker_ids()
        failure = fleet.up(SYNTHETIC | {"model": "/no/such/model"}, code=2)
        fleet.up(SYNTHETIC | {"model": "/no/such/model", "name": "renamed"}, code=2)
    assert "/no/such/model is not a folder" in failure and "stays as it was" in failure
    assert updated.isdisjoint(old) and fleet.worker_ids() == updated


@pytest.mark.full
def test_workers_find_the_controller_again_and_scale_follows(fleet):
    (controller,) = processes(psutil.Process(), "controller")
    controller.parent().kill()
    wait_until(lambda: all_ended([controller]))
    fleet.corral("scale", "m", "2")
    assert wait_until(lambda: len(fleet.worker_ids()) == 2)
    status = json.loads(fleet.corral("status", "--json", "--address", fleet.env["RAY_ADDRESS"]))
    assert sorted(replica["part"] for replica in status["replicas"]) == [
        "controller",
        "gateway",
        "m",
        "m",
    ]


@pytest.mark.full
def test_load_raises_the_replica_count_and_idleness_lowers_it(fleet):
    scaling = {
        "min": 1,
        "max": 2,
        "target_requests": 2,
        "upscale_seconds": 1,
        "downscale_seconds": 2,
    }
    fleet.up(SYNTHETIC | {"chat_template": "chatml", "replicas": scaling})
    wait_until(lambda: len(fleet.worker_ids()) == 1, seconds=120)
    with fleet.under_load(clients=8):
        assert wait_until(lambda: len(fleet.worker_ids()) == 2, seconds=120)
    assert wait_until(lambda: len(fleet.worker_ids()) == 1, seconds=120)


@pytest.mark.full
def test_one_file_serves_a_model_two_adapters_and_an_embedder_from_zero(fleet, tmp_path):
    broken = {"model": str(damaged_model(tmp_path)), "name": "broken", "replicas": ON_DEMAND}
    team = models_of_a_team(tmp_path)
    assert "acme, broken, chat, embed" in fleet.up(*team, broken)
    for _ in range(2):
        refusal = fleet.refusal("/v1/completions", 503, model="broken", prompt="Hi")["message"]
        assert "broken failed to load" in refusal and "model.safetensors" in refusal
    check_scaling_from_zero(fleet)

    team[0]["lora"]["lost"] = "./lost"
    assert "chat cannot be served" in fleet.up(*team, broken, code=2)
    assert fleet.names() == ["acme", "broken", "chat", "embed", "gpt-4o", "zenith"]


@pytest.mark.full
def test_each_replica_sees_its_own_gpus_and_too_many_are_refused_at_once(fleet):
    assert "needs 0.5 CPU and 3 GPU" in fleet.up(SYNTHETIC | {"gpus": 3}, code=2)
    gpus = {"m": 0, "both": 2, "one": 1}
    fleet.up(
        *(
            SYNTHETIC | {"chat_template": "chatml", "name": name, "gpus": count}
            for name, count in gpus.items()
        )
    )
    seen = {
        next(flag[7:] for flag in worker.cmdline() if flag.startswith("--name=")): worker.environ()[
            "CUDA_VISIBLE_DEVICES"
        ]
        for worker in processes(psutil.Process(), "worker")
    }
    assert "both: removing" in fleet.up(SYNTHETIC | {"chat_template": "chatml"})
    assert fleet.worker_ids("both") == set()
    assert (seen["m"], sorted(seen["both"].split(","))) == ("", ["0", "1"]) and seen["one"] in (
        "0",
        "1",
    )


@pytest.mark.full
def test_down_removes_everything_and_rays_own_commands_bring_it_back(cluster, fleet, tmp_path):
    family = [
        process
        for role in ("controller", "gateway", "worker")
        for process in processes(psutil.Process(), role)
    ]
    fleet.corral("down")
    assert len(family) >= 3 and all_ended(family)

    bin_folder, dashboard = (
        Path(sys.executable).parent,
        f"--address=http://127.0.0.1:{cluster.dashboard}",
    )
    fleet.file.write_text(yaml.safe_dump({"gateway": {"port": fleet.port}, "models": [SYNTHETIC]}))
    (tmp_path / "serve.yaml").write_text(fleet.corral("up", fleet.file, "--dry-run"))
    call(bin_folder / "serve", "deploy", tmp_path / "serve.yaml", dashboard)
    wait_until(fleet.workers, seconds=180)
    assert fleet.say(max_tokens=5)[0] == recited(5)

    call(
        bin_folder / "ray",
        "job",
        "submit",
        dashboard,
        "--",
        bin_folder / "corral",
        "scale",
        "m",
        "2",
    )
    assert len(fleet.worker_ids()) == 2
    fleet.corral("down")


@pytest.mark.full
@pytest.mark.parametrize("commit", commits_with("ray.json"))
def test_a_released_serve_config_deploys_with_the_secrets_that_it_stored(
    cluster, fleet, commit, tmp_path
):
    stored = recorded(commit, "ray.json")
    # Replicas publish their addresses anew.
    kept = {key: value for key, value in stored["store"].items() if "://" not in value}
    call(sys.executable, "-c", FILL_STORE, json.dumps([cluster.address, stored["namespace"], kept]))
    config = yaml.safe_dump(stored["serve_config"]).replace("port: 8000", f"port: {fleet.port}")
    (tmp_path / "serve.yaml").write_text(config)
    dashboard = f"--address=http://127.0.0.1:{cluster.dashboard}"
    call(Path(sys.executable).parent / "serve", "deploy", tmp_path / "serve.yaml", dashboard)
    api = FleetApi(fleet.url, "m", kept["secret/TEAM_KEY"])
    wait_until(api.workers, seconds=180)
    assert api.say(max_tokens=5)[0] == recited(5)
    assert fleet.http.get("/v1/models").status_code == 401
    fleet.corral("down")


@pytest.mark.full
def test_teams_and_routes_change_without_a_restart(fleet, tmp_path):
    site = f"http://127.0.0.1:{fleet.port}"
    with OidcProvider(site) as provider, MockProvider() as mock:
        fleet.env |= provider.env

        def up(*members, to="m"):
            teams = {"staff": {"members": list(members), "models": "prod", "budget": "1/day"}}
            priced = SYNTHETIC | {"price": {"input": 1}}
            more = {"sign_in": {"oidc": provider.section}, "database": f"sqlite:///{tmp_path}/db"}
            hosted = {"name": "far", "provider": {"url": mock.url, "model": "large-5"}}
            fleet.describe(priced, hosted, teams=teams, routes={"prod": {"to": to}}, **more)
            fleet.corral("up", fleet.file)
            return {each.pid for role in ROLES for each in processes(psutil.Process(), role)}

        running = up("ann@example.com")
        provider.add("ann")
        browser, _ = sign_in(site, "ann")
        key = FleetApi(site, "prod", browser.post("/keys", json={"name": "a"}).json()["key"])
        assert key.text("prod") == recited(3)
        assert browser.get("/usage?by=team").json()["rows"][0]["cost"] == 4e-6

        assert up("ann@example.com", to="far") == running
        wait_until(lambda: key.say(max_tokens=2)[0] == "From afar")

        assert up("bob@example.com") == running
        wait_until(lambda: key.http.get("/me").status_code == 403)


if HAS_LLAMA_CPP:

    @pytest.mark.full
    def test_a_gguf_file_loads_on_demand_and_its_server_ends_with_it(fleet, tiny):
        write_gguf(tiny, fleet.file.with_name("tiny.gguf"))
        fleet.up({"model": "tiny.gguf", "replicas": ON_DEMAND})
        wait_until(lambda: "tiny" in fleet.names())
        assert not servers_under(os.getpid())
        assert fleet.text("tiny")
        (server,) = servers_under(os.getpid())
        wait_until(lambda: not server.is_running(), 120)
