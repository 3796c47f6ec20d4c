"""One key's quota, constraints and long answers, beside another key's requests."""

import contextlib
import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from corral.gateway.accounts.key_editing import add_key
from corral.gateway.accounts.keys import digest
from harness.api import Api
from harness.cluster import Cluster, metric, ready, recited
from harness.processes import wait_until
from tests.support import models
from tests.support.dialogues import user
from tests.support.forks import Forked

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"
QUOTAS = {
    "burst": {"tokens": "1000/day"},
    "shared": {"tokens": "1000/day"},
    "many": {"tokens": "1000/day"},
    "live": {"tokens": "5000/day"},
    "watched": {"tokens": "9000/day; 500/hour", "requests": "2/minute"},
    "spent": {"requests": "1/day"},
    "away": {"tokens": "1000/day"},
    "ann": {},
    "bob": {},
    "monitor": {"monitor": True},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two gateways on Redis, and a worker with four slots."""
    path = tmp_path_factory.mktemp("keys") / "keys.yaml"
    for name, quotas in QUOTAS.items():
        add_key(path, {"name": name, "sha256": digest(name), **quotas})
    with Cluster(redis=True, program=Forked) as cluster:
        cluster.key_flag = f"--keys={path}"
        cluster.gateways = [
            cluster.gateway(cluster.key_flag, f"--quota-wait={wait}", key="ann")
            for wait in (300, 0)
        ]
        worker = cluster.worker("--token-interval=0.002", "--engine-arg=max_num_seqs=4")
        for gateway in cluster.gateways:
            ready(gateway, worker)
        cluster.as_key = lambda name, index=0: Api(cluster.gateways[index].url, "m", name)
        yield cluster


def ask(api, max_tokens=1, **fields):
    return api.post(COMPLETIONS, prompt="Hi", max_tokens=max_tokens, ignore_eos=True, **fields)


def tokens_left(api):
    return int(ask(api, n=128, max_tokens=8000).headers["x-ratelimit-remaining-tokens"])


@pytest.mark.parametrize(("key", "gateways"), [("burst", 1), ("shared", 2)])
def test_a_hundred_requests_at_once_overspend_by_one_answer_at_most(cluster, key, gateways):
    apis = itertools.cycle([cluster.as_key(key, index) for index in range(gateways)])
    with ThreadPoolExecutor(100) as pool:
        replies = list(pool.map(lambda api: ask(api, 299), itertools.islice(apis, 100)))
    assert {reply.status_code for reply in replies} == {200, 429}
    used = sum(reply.json()["usage"]["total_tokens"] for reply in replies if reply.is_success)
    assert used == 1200


def test_requests_wait_for_what_running_ones_reserve_but_do_not_use(cluster):
    api = cluster.as_key("many")
    with ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(lambda _: ask(api, None, stop="three"), range(10)))
    assert [reply.status_code for reply in replies] == [200] * 10
    used = sum(reply.json()["usage"]["total_tokens"] for reply in replies)
    assert wait_until(lambda: tokens_left(api) == 1000 - used)

    refusal = ask(api, 100, n=50).json()["error"]["message"]
    assert "may use 5001." in refusal and "max_tokens" in refusal


def test_tokens_are_charged_as_they_are_made_so_a_killed_gateway_forgives_none(cluster):
    doomed, other = cluster.gateway(cluster.key_flag, key="live"), cluster.as_key("live", 1)
    chunks = doomed.complete("Hi", stream=True, ignore_eos=True)
    assert "--quota-wait" in ask(other).json()["error"]["message"]

    def unspent():
        words = ask(other, 8000, n=2).json()["error"]["message"].split()
        return int(words[words.index("left,") - 1])

    assert wait_until(lambda: unspent() < 4900)
    doomed.process.stop(signal.SIGKILL)
    chunks.close()
    assert 0 < unspent() < 4900
    assert wait_until(lambda: ask(other).is_success)


def test_what_is_spent_while_redis_is_away_counts_when_it_is_back(cluster):
    api, other = cluster.as_key("away"), cluster.as_key("away", 1)
    cluster.redis.popen.send_signal(signal.SIGSTOP)
    try:
        assert ask(api, 299).is_success
        wait_until(lambda: tokens_left(api) == 700)
    finally:
        cluster.redis.popen.send_signal(signal.SIGCONT)
    # A charge that timed out may have arrived after all, and then counts twice.
    assert wait_until(lambda: tokens_left(api) < 1000 and tokens_left(other) in (400, 700))


def test_replies_and_refusals_tell_what_is_left_of_the_tightest_quotas(cluster):
    def limits(reply):
        return [
            reply.headers[f"x-ratelimit-{what}-{unit}"]
            for unit in ("requests", "tokens")
            for what in ("limit", "remaining")
        ]

    api = cluster.as_key("watched")
    first = ask(api, 9)
    assert limits(first) == ["2", "1", "500", "490"]
    assert first.headers["x-ratelimit-reset-tokens"] in ("1h0m0s", "59m59s", "59m58s")
    assert limits(ask(api, 9)) == ["2", "0", "500", "480"]
    refused = ask(api)
    assert refused.status_code == 429 and limits(refused) == ["2", "0", "500", "480"]
    assert not any("ratelimit" in name for name in ask(cluster.as_key("ann")).headers)


def helpers(gateway):
    """The running compilers. To suspend a child before its `exec` would stop the gateway too."""
    found = []
    for child in psutil.Process(gateway.process.popen.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "corral.gateway.constraints.compiler" in child.cmdline():
                found.append(child)
    return found


def costly(number):
    return {"guided_json": {"type": "array", "minItems": 10**9 + number}}


def compiles(api, pattern):
    """The synthetic worker refuses a constraint, and so shows that it has compiled."""
    return "synthetic engine" in api.post(COMPLETIONS, prompt="Hi", guided_regex=pattern).text


def test_a_spent_key_compiles_nothing_and_a_failure_is_remembered(cluster):
    gateway = cluster.gateway(cluster.key_flag, "--max-grammar-seconds=0.3", key="ann")
    spent = Api(gateway.url, "m", "spent")
    assert ask(spent).is_success
    spent.refusal(COMPLETIONS, 429, prompt="Hi", **costly(0))
    assert not helpers(gateway)

    refusal = gateway.refusal(COMPLETIONS, prompt="Hi", **costly(0))
    assert "too costly" in refusal["message"] and compiles(gateway, "a+")
    (helper,) = helpers(gateway)
    assert gateway.refusal(COMPLETIONS, prompt="Hi", **costly(0)) == refusal
    assert helpers(gateway) == [helper]

    # Waiting for the CPU does not count against the limit.
    helper.suspend()
    with ThreadPoolExecutor() as pool:
        delayed = pool.submit(compiles, gateway, "b+")
        with pytest.raises(TimeoutError):
            delayed.result(1)
        helper.resume()
        assert delayed.result()
    gateway.process.stop()


def test_one_key_never_holds_every_compiler_and_a_crash_is_our_error(cluster):
    gateway = cluster.gateway(cluster.key_flag, "--max-grammar-seconds=300", key="ann")
    with ThreadPoolExecutor(4) as pool:
        replies = [
            pool.submit(gateway.post, COMPLETIONS, prompt="Hi", **costly(n)) for n in range(4)
        ]
        wait_until(lambda: len(helpers(gateway)) == 2)
        for helper in helpers(gateway):
            helper.suspend()
        assert compiles(Api(gateway.url, "m", "bob"), "a+")

        def crash_all():
            for helper in helpers(gateway):
                with contextlib.suppress(psutil.NoSuchProcess):
                    helper.kill()
            return all(reply.done() for reply in replies)

        wait_until(crash_all)
    assert {reply.result().status_code for reply in replies} == {503}
    assert replies[0].result().json()["error"]["code"] == "compiler_failed"
    assert compiles(gateway, "b+") and "exit code -9" in gateway.process.output
    gateway.process.stop()


def test_a_key_gets_its_share_of_slots_and_paused_answers_lose_nothing(cluster):
    ann, bob = cluster.as_key("ann"), cluster.as_key("bob", 1)
    short = recited(20)
    with ThreadPoolExecutor() as pool:
        long = pool.submit(ask, ann, 2000, n=6)
        wait_until(lambda: ann.load() == (4, 2))
        for n in (1, 2, 4):
            assert [c["text"] for c in ask(bob, 20, n=n).json()["choices"]] == [short] * n
        assert sum(ann.load()) >= 5, "Bob had to wait for Ann's answers to end"
    reply = long.result().json()
    assert [choice["text"] for choice in reply["choices"]] == [recited(2000)] * 6
    assert reply["usage"]["completion_tokens"] == 12_000
    assert metric(Api(ann.url, key="monitor"), "corral_resumes_total") == 0


@pytest.mark.parametrize(("flags", "workers"), [([], 2), (["--share-cache"], 1)])
def test_routing_and_the_cache_are_per_key_unless_shared(stack, flags, workers):
    engines = [stack.add("m", models.profile(models.SMOL)) for _ in range(2)]
    with Cluster(controllers=0, program=Forked) as own:
        own.urls = [stack.controller]
        url = own.gateway("--api-key=ann", "--api-key=bob", *flags).url
        for key in ("ann", "ann", "bob", "bob"):
            Api(url, "m", key).say([user("The code is 4711. " * 50)])
    salts = [{submit.cache_salt for submit in each.submits} for each in engines if each.submits]
    assert [len(each) for each in salts] == [1] * workers
    assert len(set().union(*salts)) == workers
