"""What released commits stored outlasts an upgrade.

Their conversations are opened in `webui/test_released.py`, and Ray's store is used in
`e2e/test_ray.py`.
"""

import json

import httpx
import psutil
import pytest
from msgspec.json import decode, encode

from corral.deploy import local_ray
from corral.gateway.output.text import Decoder
from corral.model.tokenizer import load_tokenizer
from corral.protocol.profile import Profile
from corral.settings import GatewaySettings
from corral.workers.engines.synthetic import TEXT
from harness.api import Api
from harness.batches import batch_when, results_in
from harness.cluster import Cluster, ready
from harness.models import profile
from harness.processes import Process, wait_until
from tests.released import DATA, ask, commits_with, differences, recorded, statuses_of_limited_keys
from tests.released.dumps import restore_database, restore_redis
from tests.released.models import make_model
from tests.support.forks import Forked
from tests.support.openai_spec import events_of
from tests.support.scripted import Stack


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("models"), "chat")


def gateway_for_ann(cluster, commit, *flags):
    secret = recorded(commit, "secrets.json")["ann"]
    return cluster.gateway("--keys", DATA / commit / "keys.yaml", *flags, key=secret)


def check_the_same_answers(api, stored):
    for each in stored["answered"]:
        old, new = each["reply"], ask(api, each["path"], each["body"])
        if each["path"].startswith("/v1/files/") and "expires_at" in new:
            new["expires_at"] = old["expires_at"]  # Restoring has put it off.
        assert differences(old, new, each["path"]) == []


def check_that_spent_quotas_stay_spent(api, commit):
    assert statuses_of_limited_keys(api, recorded(commit, "secrets.json")) == [429, 429]


@pytest.mark.parametrize("commit", commits_with("keys.yaml"))
def test_each_key_keeps_its_models_and_its_role(commit, model):
    paths = ["/v1/models/m", "/metrics"]
    unusual = {"bob": [], "monitor": ["/metrics"], "admin": paths}
    with Stack(GatewaySettings(api_key=["unused"], keys=str(DATA / commit / "keys.yaml"))) as stack:
        stack.add("m", profile(model))
        for name, secret in recorded(commit, "secrets.json").items():
            get = Api(stack.url, key=secret).http.get
            assert get("/status").status_code == 200
            assert [path for path in paths if get(path).is_success] == unusual.get(name, paths[:1])


@pytest.mark.parametrize("commit", commits_with("redis.json"))
def test_a_profile_keeps_all_its_fields(commit):
    keys = recorded(commit, "redis.json")["keys"]
    stored = [entry["value"] for key, entry in keys.items() if ":profile:" in key]
    assert stored
    for text in stored:
        assert differences(json.loads(text), json.loads(encode(decode(text, type=Profile)))) == []


@pytest.mark.parametrize("commit", commits_with("redis.json"))
def test_models_responses_and_quotas_in_redis(commit, model):
    stored = recorded(commit, "redis.json")
    with Cluster(redis=True, program=Forked) as cluster:
        restore_redis(cluster.redis_url, stored["keys"])
        api = gateway_for_ann(cluster, commit)
        # No worker runs, so the models and their profiles can only come from Redis.
        wait_until(lambda: api.post("/tokenize", prompt="Hi").is_success)
        check_the_same_answers(api, stored)
        forgotten = stored["keys"].get("corral:v1:forgotten", {"value": []})["value"]
        assert httpx.get(f"{cluster.urls[0]}/v2/snapshot").json()["forgotten"] == forgotten
        ready(api, cluster.worker(model=model))
        check_that_spent_quotas_stay_spent(api, commit)


@pytest.mark.parametrize("commit", commits_with("database.json"))
def test_a_database_keeps_everything_and_its_unfinished_jobs_go_on(commit, model, tmp_path):
    stored = recorded(commit, "database.json")
    restore_database(tmp_path / "corral.db", stored)
    tokenizer = load_tokenizer(profile(model).tokenizer)
    recited = Decoder(tokenizer).decode((tokenizer.encode(TEXT) * 9)[:200])
    with Cluster(program=Forked) as cluster:
        api = gateway_for_ann(cluster, commit, f"--database=sqlite:///{tmp_path}/corral.db")
        assert differences(stored["usage"], api.http.get("/usage").json()["rows"]) == []
        assert api.http.get("/arena/leaderboard").is_success
        ready(api, cluster.worker("--token-interval=0", model=model))
        check_the_same_answers(api, stored)

        batch = batch_when(api.client, api.client.batches.retrieve(stored["unfinished"]["batch"]))
        _, resumed = results_in(api.client, batch.output_file_id)
        assert resumed["response"]["body"]["choices"][0]["message"]["content"] == recited
        path = f"/v1/responses/{stored['unfinished']['response']}?stream=true"
        events = events_of(api.http.get(path))
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert "".join(event.get("delta", "") for event in events) == recited
        assert events[-1]["response"]["usage"]["output_tokens"] == 200
        check_that_spent_quotas_stay_spent(api, commit)


@pytest.mark.parametrize("commit", commits_with("ray.json"))
def test_a_local_ray_is_found_and_stopped(commit, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    record, path = recorded(commit, "ray.json")["local_ray"], tmp_path / "corral/ray.json"
    path.parent.mkdir()
    with Process("600", program=["sleep"]) as head:
        started = psutil.Process(head.popen.pid).create_time()
        here = {"pid": head.popen.pid, "started": started, "folder": str(tmp_path / "ray")}
        assert here.keys() <= record.keys()
        path.write_text(json.dumps(record | here))
        assert local_ray.running_address() == record["address"]
        local_ray.stop()
        assert head.popen.poll() is not None and not path.exists()
