"""Teams under `corral serve`, at several gateways, and through kills and outages."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import redis
import yaml

from corral.gateway.accounts.counts import Count
from corral.gateway.accounts.receipts import add_receipt
from harness.api import Api
from harness.cluster import Cluster
from harness.oidc import OidcProvider, sign_in
from harness.policies import publish
from harness.processes import Process, free_port, run, wait_until
from tests.support import models
from tests.support.forks import Forked
from tests.support.lasting import sql, with_database
from tests.support.people import as_person, with_new_key, write_keys
from tests.support.tiers import repeats

# One token of prompt and nine of answer, at 1,000 for a million.
REQUEST, COST = {"prompt": [7], "max_tokens": 9, "ignore_eos": True}, 0.01
PRICES = {"m": {"input": 1000}}
MODEL = {"model": models.SMOL, "name": "m", "engine": "synthetic", "token_interval": 0}


def ask(client):
    return client.post("/v1/completions", **REQUEST)


def gateway(cluster, folder, database, **policy):
    api = cluster.gateway("--sign-in", "--keys", write_keys(folder), "--database", database)
    publish(cluster.urls[0], **policy)
    wait_until(lambda: as_person(api, "ann").http.get("/v1/models/m").is_success)
    return api


def test_serve_signs_people_in_applies_each_save_and_keeps_sessions(tmp_path, sqlite_url):
    port, path = free_port(), tmp_path / "team.yaml"
    site = f"http://127.0.0.1:{port}"

    def save(members, *more):
        teams = {"staff": {"members": members, "budget": "1/day"}}
        listed = [MODEL | {"price": PRICES["m"]}, *more]
        content = {"sign_in": {"oidc": provider.section}, "teams": teams, "models": listed}
        path.write_text(yaml.safe_dump(content | {"database": sqlite_url}))

    @contextlib.contextmanager
    def serving():
        flags = f"--port={port}", "--no-ui"
        with Process("serve", path, *flags, env=provider.env, program=Forked) as process:
            process.wait_for("ready at")
            yield process

    with OidcProvider(site) as provider:
        provider.add("ann"), provider.add("bob")
        save(["ann@example.com", "bob@example.com"])
        assert "OIDC_SECRET, which is not set" in run("serve", path).stderr
        with serving() as process:
            assert httpx.get(f"{site}/v1/models").status_code == 401
            (ann, _), (bob, _) = sign_in(site, "ann"), sign_in(site, "bob")
            key = Api(site, "m", bob.post("/keys", json={"name": "a"}).json()["key"])
            assert key.say(max_tokens=2)[0]
            assert "person=bob@example.com team=staff" in process.wait_for(r"key=a .*")[0]

            # The model is refused, and the removal holds all the same.
            save(["ann@example.com"], {"model": str(tmp_path / "missing"), "name": "new"})
            wait_until(lambda: ask(key).status_code == 403)
            assert [each.get("/me").status_code for each in (ann, bob)] == [200, 403]
            process.wait_for("stays as it was")
            save(["ann@example.com"])
        with serving():
            assert ann.get("/me").json()["limits"][0]["remaining"] < 1
            assert bob.get("/me").status_code == 403


@pytest.mark.parametrize("database", ["sqlite", *repeats("postgres")], indirect=True)
def test_a_teams_budget_holds_across_two_gateways_and_a_kill(tmp_path, database):
    teams = {"staff": {"members": ["*@example.com"], "budget": "0.395/month"}}
    with Cluster(program=Forked) as cluster, ThreadPoolExecutor(6) as pool:
        cluster.worker("--token-interval=0")

        def start():
            return gateway(cluster, tmp_path, database, teams=teams, prices=PRICES)

        def answered(gateways, count):
            people = [as_person(gateways[n % 2], f"p{n % 5}") for n in range(count)]
            statuses = [reply.status_code for reply in pool.map(ask, people)]
            assert set(statuses) <= {200, 429}
            return statuses.count(200)

        def left(api):
            return as_person(api, "ann").http.get("/me").json()["limits"][0]["remaining"]

        first, second = start(), start()
        # A key works at once at another gateway, and soon ends there too.
        made = with_new_key(as_person(first, "ann")).made
        elsewhere = Api(second.url, "m", made["key"])
        assert ask(elsewhere).is_success
        first.http.delete(f"/keys/{made['id']}").raise_for_status()
        wait_until(lambda: elsewhere.http.get("/me").status_code == 401)

        assert answered([first, second], 19) == 19
        wait_until(lambda: left(second) == pytest.approx(0.195))
        first.process.stop(signal.SIGKILL)
        third = start()
        assert answered([second, third], 40) == 20
        wait_until(lambda: left(third) == 0)

        for api in (second, third):
            api.process.stop(signal.SIGKILL)
        assert "budget, 0.395 per 1 month, is spent" in ask(as_person(start(), "ann")).text


@pytest.mark.full
def test_known_people_and_keys_are_served_while_the_database_is_down(tmp_path, postgres):
    database = postgres.new_database()
    with Cluster(program=Forked) as cluster:
        cluster.worker("--token-interval=0")
        teams = {"staff": {"members": ["*@example.com"], "budget": "9/day"}}
        port = free_port()
        with OidcProvider(f"http://127.0.0.1:{port}") as provider:
            policy = {"teams": teams, "prices": PRICES, "sign_in": {"oidc": provider.section}}
            provider.add("ann")
            cluster.env = provider.env
            first = cluster.gateway(f"--port={port}", "--sign-in", "--database", database)
            second = gateway(cluster, tmp_path, database, **policy)
            wait_until(lambda: first.http.get("/auth/methods").json()["oidc"])
            browser, _ = sign_in(first.url, "ann")
        key = Api(second.url, "m", browser.post("/keys", json={"name": "a"}).json()["key"])
        assert ask(key).is_success

        postgres.stop()
        try:
            body = {"model": "m", **REQUEST}
            assert browser.post(f"{second.url}/v1/completions", json=body).is_success
            assert ask(key).is_success and ask(as_person(second, "new")).is_success
            assert ask(Api(second.url, "m", "sk-corral-unknown")).status_code == 401
            assert browser.post("/keys", json={"name": "b"}).status_code == 503
        finally:
            postgres.start()

        def cost():
            reply = second.http.get("/usage?by=team")
            return reply.is_success and reply.json()["rows"][0]["cost"]

        wait_until(lambda: cost() == pytest.approx(4 * COST))


def test_redis_learns_once_of_a_charge_whose_gateway_died_after_its_commit(tmp_path, sqlite_url):
    count = Count("team:staff", "tokens", 3600)

    def store(receipt, amount):
        with_database(sqlite_url, lambda each: each.write(add_receipt, receipt, {count: amount}))

    store("first", 7)
    with Cluster(redis=True, program=Forked) as cluster:
        for _ in range(2):
            cluster.gateway("--database", sqlite_url)
        wait_until(lambda: not sql(sqlite_url, "SELECT * FROM receipts"))
        store("first", 7)  # As if its gateway had told Redis, and died before deleting it.
        store("second", 5)
        wait_until(lambda: not sql(sqlite_url, "SELECT * FROM receipts"))
        stored = redis.Redis.from_url(cluster.redis_url)
        assert stored.get(f"corral:v1:spent:{count.name}") == b"12"
        assert 0 < stored.ttl(f"corral:v1:spent:{count.name}") <= 3600
