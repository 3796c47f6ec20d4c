from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from corral.gateway.fleet.routing import PrefixIndex, Router, routed_ids
from corral.protocol.wire import Image, Submit
from corral.settings import GatewaySettings
from corral.workers.fair_queue import FairQueue
from harness.api import Api
from harness.processes import wait_until
from tests.support import models
from tests.support.dialogues import assistant, user
from tests.support.scripted import Stack


@dataclass(eq=False)
class Worker:
    queue_depth: int = 0
    cache_tokens: int = 10_000
    prefixes: PrefixIndex = field(default_factory=PrefixIndex)


def chat(number, tokens):
    """With a system prompt that all have in common."""
    return [0] * 40 + [number] * tokens


def test_a_prefix_keeps_its_worker_until_that_is_much_busier():
    router, workers = Router("prefix"), [Worker(), Worker()]
    home = router.choose(workers, chat(1, 200))
    home.queue_depth = 8
    assert router.choose(workers, chat(1, 400)) is home
    home.queue_depth = 9
    assert router.choose(workers, chat(1, 600)) is not home


def test_new_chats_spread_although_they_share_a_system_prompt():
    router, workers = Router("prefix"), [Worker(), Worker(), Worker()]
    assert {router.choose(workers, chat(number, 100)) for number in (1, 2, 3)} == set(workers)


def test_pictures_of_one_size_are_told_apart():
    router, workers = Router("prefix"), [Worker(), Worker()]

    def choose(digest):
        submit = Submit(chat(1, 400), 1, images=(Image(digest, 40, 440, 1, b""),))
        return router.choose(workers, routed_ids(submit))

    red, blue = choose("red"), choose("blue")
    assert red is not blue and [choose("blue"), choose("blue"), choose("red")] == [blue, blue, red]


def test_what_a_cache_cannot_hold_is_forgotten():
    router, small, other = Router("prefix"), Worker(cache_tokens=300), Worker()
    router.choose([small], chat(1, 250))
    router.choose([small], chat(2, 250))
    small.queue_depth = 1
    assert router.choose([small, other], chat(1, 260)) is other
    assert router.choose([small, other], chat(2, 260)) is small


def test_the_other_policies_ignore_prefixes():
    workers = [Worker(queue_depth=5), Worker()]
    least, turns = Router("least-loaded"), Router("round-robin")
    assert {least.choose(workers, chat(1, 200)) for _ in range(4)} == {workers[1]}
    workers = [Worker(queue_depth=5), Worker()]
    assert [turns.choose(workers, chat(1, 200)) for _ in range(4)] == workers * 2


def test_each_conversation_stays_on_its_worker(stack):
    for _ in range(2):
        stack.add("smol", models.profile(models.SMOL))
    homes = {topic: set() for topic in "abc"}
    for turns in range(4):
        for topic, seen in homes.items():
            messages = [user(f"{topic} " * 100), *[assistant("Yes."), user("Go on.")] * turns]
            seen.add(
                stack.post("/v1/chat/completions", messages=messages).headers["x-corral-worker"]
            )
    assert [len(seen) for seen in homes.values()] == [1, 1, 1] and homes["a"] != homes["b"]


def test_tenants_take_turns_in_a_queue():
    queue = FairQueue()
    for key, item in enumerate(["a1", "a2", "a3", "a4", "b1", "c1", "b2"]):
        queue.add(key, item[0], item)
    assert queue.remove(1) and not queue.remove(1)
    assert [queue.pop() for _ in range(len(queue))] == ["a1", "b1", "c1", "a3", "b2", "a4"]


def test_a_key_that_fills_a_queue_does_not_lock_out_another():
    with (
        Stack(GatewaySettings(api_key=["unused", "other"])) as greedy,
        ThreadPoolExecutor(8) as pool,
    ):
        engine = greedy.add("smol", models.profile(models.SMOL), max_waiting=4)
        engine.stall_after, engine.reports_running = 0, False
        answers = [pool.submit(greedy.say) for _ in range(4)]
        wait_until(lambda: len(engine.submits) == 4)
        assert greedy.refusal("/v1/completions", 429, prompt="Hi")["code"] == "overloaded"
        answers.append(pool.submit(Api(greedy.url, "smol", "other").say))
        wait_until(lambda: len(engine.submits) == 5)
        engine.reset()
        assert {answer.result() for answer in answers} == {("Hello there", "stop")}
