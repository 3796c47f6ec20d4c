"""A bad checkpoint, profile or name harms no other model, and a part that starts fails nobody."""

import gc
import shutil
import weakref

import httpx
import msgspec
import pytest
import redis
from msgspec.structs import replace

from corral.gateway.prompt.model import Model
from corral.protocol.membership import WorkerInfo
from harness.api import Api
from harness.cluster import Cluster, ready, recited
from harness.processes import free_port, wait_until
from tests.support import models
from tests.support.forks import Forked

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    """Two gateways and one good model, on Redis."""
    with Cluster(redis=True, program=Forked) as cluster:
        cluster.apis = [cluster.gateway(), cluster.gateway()]
        worker = cluster.worker("--token-interval=0")
        for api in cluster.apis:
            ready(api, worker)
        yield cluster


def statuses(api):
    return {model["id"]: model for model in api.http.get("/status").json()["models"]}


def finish(process):
    return process.popen.wait(60), process.output


def answers_without_a_name(api):
    reply = api.ok("/v1/completions", model=None, prompt="Hi", max_tokens=3)
    return reply["choices"][0]["text"] == recited(3)


@pytest.mark.parametrize("source", ["{% if %}", "{{ 1 | nothing }}", "{% for a in b %}" * 30])
def test_a_worker_with_a_broken_tool_template_is_refused_at_its_start(
    cluster, tiny, tmp_path, source
):
    folder = shutil.copytree(tiny, tmp_path / "broken")
    (folder / "additional_chat_templates").mkdir()
    ends = "{% endfor %}" * source.count("{% for")
    (folder / "additional_chat_templates/tool_use.jinja").write_text(source + ends)
    code, output = finish(cluster.worker(model=folder))
    assert code == 2 and "The tool_use template has an error" in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"tool_template": "{% if %}"}, "template has an error on line 1"),
        ({"tokenizer": "{}"}, "added_tokens"),
        ({"format": 2}, "cannot read it"),
    ],
)
def test_a_profile_that_cannot_be_used_disables_its_model_alone(cluster, changes, reason):
    # As a worker and a controller of another version would have stored it.
    name = revision = next(iter(changes))
    profile = replace(models.profile(models.SMOL), revision=revision, **changes)
    worker = WorkerInfo(
        name, f"http://127.0.0.1:{free_port()}", (name,), "hf", "ready", revision, {}, 0, 9
    )
    with redis.Redis.from_url(cluster.redis_url) as store:
        store.set(f"corral:v1:profile:{revision}", msgspec.json.encode(profile))
    httpx.put(f"{cluster.urls[0]}/v2/workers/{name}", content=msgspec.json.encode(worker))

    old, new = cluster.apis[0], cluster.gateway()
    newcomer = cluster.worker("--token-interval=0")
    for api in (old, new):
        ready(api, newcomer)
        wait_until(lambda api=api: reason in (statuses(api).get(name, {}).get("error") or ""))
        assert reason in api.refusal("/v1/completions", 503, model=name, prompt="Hi")["message"]
        assert answers_without_a_name(api)
    newcomer.stop(), new.process.stop()
    httpx.delete(f"{cluster.urls[0]}/v2/workers/{name}")
    assert old.http.delete(f"/v1/models/{name}").json()["deleted"]


@pytest.mark.parametrize("through", ["gateway", "controller"])
def test_forget_removes_a_name_from_every_gateway_once_it_has_no_worker(cluster, through):
    first, second = cluster.apis
    place = f"--url={first.url}" if through == "gateway" else f"--controller={cluster.urls[0]}"
    worker = cluster.worker("--name=team/typo")
    ready(first, worker), ready(second, worker)
    code, output = finish(cluster.start("forget", "team/typo", place))
    assert code == 2 and "still has the worker" in output

    worker.stop()
    assert second.refusal("/v1/completions", 503, model="team/typo", prompt="Hi")
    assert finish(cluster.start("forget", "team/typo", place)) == (0, "team/typo is forgotten.\n")
    wait_until(lambda: statuses(second).keys() == statuses(first).keys() == {"m"})
    assert answers_without_a_name(second)
    code, output = finish(cluster.start("forget", "team/typo", place))
    assert code == 2 and ": m." in output


def test_a_name_whose_worker_fails_to_load_goes_by_itself(cluster, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "broken")
    (folder / "model.safetensors").write_bytes(b"half a download")
    flags = ["--name=never", "--engine=hf", f"--controller={cluster.urls[0]}"]
    code, output = finish(cluster.start("worker", folder, *flags))
    assert code == 2 and "Cannot load the weights" in output and "serves" not in output
    wait_until(lambda: "never" not in httpx.get(f"{cluster.urls[0]}/v2/snapshot").text)
    wait_until(lambda: all("never" not in statuses(api) for api in cluster.apis))


def test_a_gateway_frees_the_profile_of_a_forgotten_name(stack):
    engine = stack.add("gone", replace(models.profile(models.SMOL), revision="gone"))
    stack.say()
    wait_until(lambda: stack.http.get("/status/history").json()["points"])
    (model,) = (
        weakref.ref(it) for it in gc.get_objects() if type(it) is Model and it.revision == "gone"
    )
    engine.stop(), engine.life.result(60)
    wait_until(lambda: stack.http.delete("/v1/models/gone").is_success)
    assert wait_until(lambda: [gc.collect()] and model() is None)


def test_a_new_gateways_first_request_is_served(cluster):
    port = free_port()
    gateway = cluster.start("gateway", f"--port={port}", f"--controller={cluster.urls[0]}")
    api = Api(f"http://127.0.0.1:{port}", "m")
    first = wait_until(lambda: [api.post("/v1/completions", prompt="Hi", max_tokens=1)])[0]
    assert first.status_code == 200, first.text
    gateway.stop()


def test_a_worker_says_that_it_serves_only_when_it_does(cluster):
    code, output = finish(cluster.worker("--chat-template=chatml"))
    assert code == 2 and "already served" in output and "serves" not in output

    with Cluster(program=Forked) as own:
        api = own.gateway()
        own.worker("--token-interval=0").wait_for("serves m")
        assert answers_without_a_name(api)
