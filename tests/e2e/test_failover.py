"""Workers, controllers and Redis that die, hang or are replaced under running streams."""

import asyncio
import itertools
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema
import openai
import pytest

from corral.errors import SetupError
from corral.settings import GatewaySettings
from corral.workers import watchdog
from harness.chaos import run_chaos
from harness.cluster import Cluster, interrupted, metric, ready, recited
from harness.processes import wait_until
from tests.support import models
from tests.support.dialogues import TOOL, json_format, object_of, spell
from tests.support.forks import Forked
from tests.support.scripted import Stack

STORY = object_of(
    title={"type": "string", "minLength": 40, "maxLength": 60}, pages={"enum": [1, 20]}
)


@pytest.mark.full
@pytest.mark.slow
def test_kill_9_of_a_real_worker_changes_no_answer():
    requests = [
        {"messages": "Write about rain.", "max_tokens": 24},
        {
            "messages": "Write about rain.",
            "max_tokens": 24,
            "temperature": 1,
            "seed": 3,
            "n": 2,
            "presence_penalty": 1,
        },
        {"messages": "Describe a book.", "response_format": json_format(STORY)},
    ]
    with Cluster(program=Forked) as cluster:
        api = cluster.gateway("--routing=round-robin")
        workers = ready(api, *(cluster.worker("--threads=1", engine="hf") for _ in range(4)))
        for moved, fields in enumerate(requests, 1):
            calm = api.chat(**fields)
            texts, usage = interrupted(api, workers, **fields)
            assert texts == [choice.message.content for choice in calm.choices]
            assert usage.total_tokens == calm.usage.total_tokens
            assert metric(api, "corral_resumes_total") >= moved
        jsonschema.validate(json.loads(texts[0]), STORY)


@pytest.mark.full
@pytest.mark.slow
def test_no_stream_fails_in_a_short_chaos_run():
    outcomes, havoc, resumes = run_chaos(streams=200, clients=20, program=Forked)
    assert outcomes.keys() == {"whole"} and outcomes["whole"] >= 200
    assert len(havoc) == 5 and resumes > 0


@pytest.mark.parametrize("death", range(1, 12))
def test_a_move_at_any_token_keeps_stop_strings_and_calls_whole(pair, death):
    moves = 0
    for text, fields in [
        ("a🦩 green pepper soup, and more", {"stop": "pepper soup,"}),
        (spell("hermes", ("set_lamp", {"on": True})), {"tools": [TOOL]}),
    ]:
        for engine in pair.engines:
            engine.will_say(text)
            engine.drop_after = None
        calm = pair.chat(n=2, **fields)
        for engine in pair.engines:
            engine.drop_after = death
        resumes = metric(pair, "corral_resumes_total")
        moved = pair.chat(n=2, **fields)
        # Both answers move, unless they have ended before the token at which they are dropped.
        if death < calm.usage.completion_tokens // 2:
            assert metric(pair, "corral_resumes_total") == resumes + 2
            moves += 2
        assert moved.usage == calm.usage
        for before, after in zip(calm.choices, moved.choices, strict=True):
            assert (after.message.content, after.finish_reason) == (
                before.message.content,
                before.finish_reason,
            )
            assert [c.function for c in after.message.tool_calls or ()] == [
                c.function for c in before.message.tool_calls or ()
            ]
    assert moves


@pytest.fixture(scope="module")
def pair():
    with Stack() as stack:
        stack.engines = [stack.add("smol", models.profile(models.SMOL)) for _ in range(2)]
        yield stack


def test_with_no_worker_left_an_answer_waits_for_one_but_not_for_ever():
    with Stack(GatewaySettings(worker_wait=3)) as stack, ThreadPoolExecutor() as pool:
        stack.add("smol", models.profile(models.SMOL)).die_after = 1
        answer = pool.submit(stack.say, stream=True)
        wait_until(lambda: not stack.workers())
        heir = stack.add("smol", models.profile(models.SMOL))
        assert answer.result() == ("Hello there", "stop")
        heir.die_after = 1
        with pytest.raises(openai.APIError, match="within 3 seconds"):
            stack.say(stream=True)


@pytest.mark.slow
def test_a_frozen_worker_loses_its_stream_and_a_draining_one_finishes_it():
    with Cluster(program=Forked) as cluster:
        api = cluster.gateway()
        workers = ready(api, cluster.worker(), cluster.worker())
        assert interrupted(api, workers, signal.SIGSTOP, max_tokens=50)[0] == [recited(50)]
        assert metric(api, "corral_resumes_total") == 1
        (last,) = workers.values()
        assert interrupted(api, workers, signal.SIGTERM, max_tokens=50)[0] == [recited(50)]
        assert metric(api, "corral_resumes_total") == 1
        assert last.popen.wait(60) == 0


def test_what_outlasts_a_drain_moves_and_costs_no_resume():
    with Stack(GatewaySettings(max_resumes=0)) as stack, ThreadPoolExecutor() as pool:
        leaving = stack.add("smol", models.profile(models.SMOL), drain_seconds=0.1)
        leaving.stall_after = 1
        answer = pool.submit(stack.say)
        wait_until(lambda: leaving.submits)
        stack.add("smol", models.profile(models.SMOL))
        leaving.stop()
        assert answer.result() == ("Hello there", "stop")


def test_a_higher_generation_takes_over_with_no_failed_request(stack):
    old = stack.add("smol", models.profile(models.SMOL))
    with ThreadPoolExecutor() as pool:
        done = []
        answers = pool.submit(
            lambda: {stack.say() for _ in itertools.takewhile(lambda _: not done, range(10_000))}
        )
        new = stack.add("smol", models.profile(models.SMOL, "chatml"), generation=1)
        wait_until(lambda: new.submits)
        served_by_old = len(old.submits)
        old.stop()
        old.life.result(60)
        done.append(True)
        assert answers.result() == {("Hello there", "stop")}
    assert len(old.submits) == served_by_old


@pytest.mark.slow
def test_controllers_share_a_fleet_through_redis_and_all_rejoin_after_it_restarts_empty():
    with Cluster(controllers=2, redis=True, program=Forked) as cluster:
        api = cluster.gateway(controller=1)
        ready(api, cluster.worker("--token-interval=0", controller=0))
        cluster.redis.stop(signal.SIGKILL)
        wait_until(lambda: httpx.get(f"{cluster.urls[1]}/v2/snapshot").status_code == 503)
        assert api.say(max_tokens=9)[0] == recited(9)
        cluster.start_redis()
        newcomer = cluster.gateway(controller=1)
        wait_until(newcomer.workers)
        assert newcomer.say(max_tokens=9)[0] == api.say(max_tokens=9)[0] == recited(9)


@pytest.mark.slow
def test_a_dead_controllers_last_word_does_not_keep_a_dead_worker_listed():
    with Cluster(controllers=2, program=Forked) as cluster:
        api = cluster.gateway()
        (worker,) = ready(api, cluster.worker()).values()
        wait_until(
            lambda: all(httpx.get(f"{url}/v2/snapshot").json()["workers"] for url in cluster.urls)
        )
        cluster.controllers[0].stop(signal.SIGKILL)
        worker.stop()
        assert wait_until(lambda: api.http.get("/status").json()["workers"] == [])


@pytest.mark.parametrize(
    ("has_work", "computes", "hangs"),
    [(True, False, True), (True, True, False), (False, False, False)],
)
def test_the_watchdog_tells_a_hang_from_a_long_prefill_and_from_rest(has_work, computes, hangs):
    async def scenario():
        ticks = itertools.count()
        watching = asyncio.create_task(
            watchdog.watch(
                lambda: next(ticks) * 0,
                lambda: has_work,
                itertools.count(0, int(computes)).__next__,
                tick=0,
            )
        )
        for _ in range(100):
            await asyncio.sleep(0)
        return watching.done() and isinstance(watching.exception(), SetupError)

    assert asyncio.run(scenario()) == hangs
