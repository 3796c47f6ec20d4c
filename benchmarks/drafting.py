"""The HF engine with and without drafting: python -m benchmarks.drafting [MODEL]"""

import colorsys
import functools
import inspect
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.rounds import in_turn
from corral.bench.driver import prose
from harness.api import served
from harness.models import GRANITE

CODE = inspect.getsource(colorsys.rgb_to_hsv)
SUBJECTS = ["a lighthouse", "a lost key", "the first snow", "a night train", "an old map"]


def copy(rng):
    text = prose(120, rng).partition(" ")[2]
    return f"Repeat this text exactly, and say nothing else.\n\n{text}"


def edit(rng):
    name = rng.choice(["top", "high", "most", "peak"])
    return f"Rename maxc to {name} in this function. Reply with the code alone.\n\n{CODE}"


def story(rng):
    return f"Write a story about {rng.choice(SUBJECTS)} in the year {rng.randrange(1500, 2500)}."


def speed(api, answers, task, clients, fields, seed):
    """Tokens a second, with the prompts' time. Each answer must equal the other server's."""
    rng = random.Random(seed)
    requests = [(task(rng), rng.getrandbits(32)) for _ in range(max(clients, 2))]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda it: api.chat(it[0], seed=it[1], **fields), requests))
    seconds = time.perf_counter() - start
    texts = [reply.choices[0].message.content for reply in replies]
    assert answers.setdefault(seed, texts) == texts
    return sum(reply.usage.completion_tokens for reply in replies) / seconds


SAMPLED = {"temperature": 0.8, "max_tokens": 128}
WORK = {
    "1 client, copying a text": (copy, 1, {"max_tokens": 256}, 2.0),
    "1 client, editing a function": (edit, 1, {"max_tokens": 256}, 2.0),
    "1 client, new prose": (story, 1, SAMPLED, 0.97),
    "16 clients, new prose": (story, 16, SAMPLED, 0.97),
}

model = sys.argv[1] if sys.argv[1:] else GRANITE
with served(model, "--engine-arg=draft_tokens=0") as plain, served(model) as drafting:
    apis = {"drafting off": plain, "drafting on": drafting}
    for api in apis.values():
        api.say(max_tokens=8)
    for label, (*work, target) in WORK.items():
        answers = {}
        runs = {name: functools.partial(speed, api, answers, *work) for name, api in apis.items()}
        in_turn(f"{model}, {label}", "tokens/s", runs, target)
