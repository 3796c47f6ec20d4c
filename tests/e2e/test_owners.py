"""A key's life at a real gateway: its role, a new secret, and its end."""

import httpx
import pytest

from corral.gateway.accounts.key_editing import add_key, remove_key
from corral.gateway.accounts.keys import digest
from harness.api import Api
from harness.batches import batch_when, chat_body, lines_of, start_batch
from harness.cluster import Cluster, ready
from harness.processes import Process, wait_until
from tests.support.forks import Forked


@pytest.fixture(scope="module")
def cluster():
    with Cluster(program=Forked) as cluster:
        cluster.only_worker = cluster.worker("--token-interval=0.002")
        yield cluster


@pytest.fixture
def keys(tmp_path):
    path = tmp_path / "keys.yaml"
    for name, rights in {
        "ann": {"models": ["m"], "requests": "4/day"},
        "bob": {},
        "boss": {"admin": True},
        "eye": {"monitor": True},
    }.items():
        add_key(path, {"name": name, "sha256": digest(name), **rights})
    return path


@pytest.fixture
def gateway(cluster, keys):
    """Starts a gateway on the key file, which is Bob's client of it too."""
    started = []

    def gateway(*flags, **env):
        cluster.env = env
        started.append(api := cluster.gateway("--keys", keys, *flags, key="bob"))
        ready(api, cluster.only_worker)
        return api

    yield gateway
    for api in started:
        api.process.stop()


def status(api, key, path="/status", method="GET"):
    return api.http.request(method, path, headers={"authorization": f"Bearer {key}"}).status_code


def test_a_new_secret_keeps_the_owners_files_jobs_usage_and_counts(gateway, keys):
    api = gateway()
    old = Api(api.url, "m", "ann")
    response = old.ok("/v1/responses", input="Hi", max_output_tokens=2)
    batch = start_batch(old.client, lines_of([chat_body("m", max_tokens=500)]))
    with Process("key", "ann", "--rotate", "--keys", keys, program=Forked) as rotating:
        assert rotating.popen.wait(60) == 0
        new = Api(api.url, "m", rotating.wait_for(r"corral-[\w-]{43}")[0])
    assert wait_until(lambda: status(api, "ann") == 401)
    assert new.http.get(f"/v1/responses/{response['id']}").json() == response
    assert batch_when(new.client, batch).request_counts.completed == 1
    reply = new.post("/v1/completions", prompt="Hi", max_tokens=1)
    assert reply.headers["x-ratelimit-remaining-requests"] == "1"
    assert [(row["key"], row["requests"]) for row in new.http.get("/usage").json()["rows"]] == [
        ("ann", 3)
    ]
    assert status(api, "bob", f"/v1/batches/{batch.id}") == 404


def test_a_revoked_key_is_not_revived_by_the_gateways_variable_or_flag(gateway, keys):
    api = gateway("--api-key=boss", CORRAL_API_KEY="ann")
    by_variable = gateway(CORRAL_API_KEY="ann")
    remove_key(keys, "ann")
    remove_key(keys, "boss")
    assert wait_until(lambda: status(api, "boss") == status(by_variable, "ann") == 401)
    assert status(gateway(CORRAL_API_KEY="ann"), "ann") == 401


def test_a_key_whose_hash_has_left_the_file_is_refused_whatever_else_is_wrong(gateway, keys):
    api, whole = gateway(), keys.read_text()
    broken = whole.replace("monitor: true", "monitor: [true")
    for key, text in {
        "ann": broken.replace(digest("ann"), ""),
        "boss": broken.replace(f"sha256: {digest('boss')}", f"# sha256: {digest('boss')}"),
        "eye": broken.replace(f"sha256: {digest('eye')}", f"owner: {digest('eye')}"),
    }.items():
        assert status(api, key) == 200
        keys.write_text(text)
        assert wait_until(lambda key=key: status(api, key) == 401) and status(api, "bob") == 200
    assert "not a valid key file: line" in api.process.output
    keys.unlink()
    assert wait_until(lambda: status(api, "bob") == 401)
    keys.write_text(whole)
    assert wait_until(lambda: status(api, "bob") == status(api, "ann") == 200)


def test_only_operators_remove_models_and_read_metrics(gateway):
    def rights(api, key):
        return status(api, key, "/metrics"), status(api, key, "/v1/models/m", "DELETE")

    api, several = gateway("--api-key=shared"), gateway("--api-key=one", "--api-key=two")
    assert rights(api, "bob") == rights(several, "one") == (403, 403)
    assert rights(api, "eye") == (200, 403)
    assert rights(api, "boss") == rights(api, "shared") == (200, 409)  # It still has a worker.


def test_only_operators_see_why_the_cluster_file_was_refused(gateway, cluster):
    def errors(key):
        httpx.put(f"{cluster.urls[0]}/v2/reports/d", json={"id": "d", "file_errors": ["/srv/x"]})
        return Api(api.url, key=key).http.get("/status").json()["file_errors"]

    api = gateway()
    wait_until(lambda: errors("boss") == ["/srv/x"])
    assert errors("bob") == ["The cluster file has an error. An operator's key shows it."]


def test_streams_and_known_keys_go_on_while_thousands_of_keys_are_read(gateway, keys):
    api = gateway()
    many = (f"- {{name: k{n}, sha256: {digest(f'k{n}')}, tokens: 9/day}}\n" for n in range(5000))
    with api.chat(stream=True, max_tokens=300) as chunks:
        keys.write_text(keys.read_text() + "".join(many))
        assert status(api, "bob") == 200
        assert list(chunks)[-1].choices[0].finish_reason == "length"
    assert wait_until(lambda: status(api, "k4999") == 200)
