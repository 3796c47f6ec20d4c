"""Quotas add up across edits, gateways that share a database, and kills."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.api import Api
from harness.batches import batch_when, chat_body, lines_of, start_batch
from harness.cluster import Cluster, ready
from harness.processes import run, wait_until
from tests.support.forks import Forked

SHORT = {"prompt": "Hi", "max_tokens": 4}


def make_key(folder, *quotas):
    keys = folder / "keys.yaml"
    return keys, run("key", "ann", "--keys", keys, *quotas).stdout.strip()


def left(reply, unit):
    return int(reply.headers[f"x-ratelimit-remaining-{unit}"])


@pytest.mark.parametrize("redis", [False, True], ids=["database", "redis"])
def test_an_edit_of_a_quota_keeps_what_was_spent(tmp_path, sqlite_url, redis):
    keys, key = make_key(tmp_path, "--requests=3/day")
    with Cluster(redis=redis, program=Forked) as cluster:
        api = cluster.gateway("--keys", keys, "--database", sqlite_url, key=key)
        ready(api, cluster.worker())

        def ask_under(quota):
            keys.write_text(text.replace("3/day", quota))
            limit = quota.partition("/")[0]
            wait_until(lambda: api.http.get("/me").json()["requests"] == quota)
            reply = api.post("/v1/completions", **SHORT)
            assert reply.headers["x-ratelimit-limit-requests"] == limit
            return reply.status_code, left(reply, "requests")

        text = keys.read_text()
        assert [ask_under("3/day") for _ in range(3)] == [(200, 2), (200, 1), (200, 0)]
        assert ask_under("2/day") == (429, 0)
        assert ask_under("5/24 hours") == (200, 1)


@pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)
def test_two_gateways_with_one_database_allow_a_quota_once(tmp_path, database):
    keys, by_requests = make_key(tmp_path, "--requests=9/day")
    by_tokens = run("key", "bob", "--keys", keys, "--tokens=40/day").stdout.strip()
    with Cluster(program=Forked) as cluster, ThreadPoolExecutor(6) as pool:
        worker = cluster.worker()
        flags = "--keys", keys, "--database", database
        gateways = [cluster.gateway(*flags, key=by_requests) for _ in range(2)]
        for api in gateways:
            ready(api, worker)

        def answered(key):
            def ask(number):
                return Api(gateways[number % 2].url, key=key).post("/v1/completions", **SHORT)

            replies = [ask(0), *pool.map(ask, range(30))]
            assert {reply.status_code for reply in replies} == {200, 429}
            return [reply.json()["usage"]["total_tokens"] for reply in replies if reply.is_success]

        assert len(answered(by_requests)) == 9
        used = answered(by_tokens)
        assert 40 <= sum(used) <= 40 + used[0]


def test_a_killed_gateway_loses_none_of_its_jobs_counts(tmp_path, database):
    keys, key = make_key(tmp_path, "--requests=1000/day", "--tokens=900000/day")
    with Cluster(program=Forked) as cluster:
        worker = cluster.worker()
        flags = "--keys", keys, "--database", database, "--lease-seconds=1"
        first = cluster.gateway(*flags, key=key)
        ready(first, worker)
        batch = start_batch(first.client, lines_of([chat_body(first.model, max_tokens=8)] * 300))
        batch_when(first.client, batch, lambda now: now.request_counts.completed > 40)
        first.process.stop(signal.SIGKILL)

        second = cluster.gateway(*flags, key=key)
        batch = batch_when(second.client, batch)
        second.process.stop(signal.SIGKILL)

        third = cluster.gateway(*flags, key=key)
        ready(third, worker)
        own = []

        def has_all_that_is_left():
            reply = third.post("/v1/completions", **SHORT)
            own.append(reply.json()["usage"]["total_tokens"])
            spent = 1000 - left(reply, "requests"), 900000 - left(reply, "tokens")
            return spent == (300 + len(own), batch.usage.total_tokens + sum(own))

        wait_until(has_all_that_is_left)  # The dead gateways' reservations have to lapse.
