"""What batches and the database cost: python -m benchmarks.batches [latency|memory|cpu]"""

import random
import statistics
import sys
import time
from functools import partial

from benchmarks.gateway import PACE, compare, corral_gateway, megabytes, per_request
from benchmarks.rounds import in_turn
from harness import models
from harness.api import served
from harness.batches import batch_when, chat_body, lines_of, start_batch
from harness.cluster import Cluster, ready
from harness.processes import memory_growth

WORDS = [
    "river",
    "stone",
    "bird",
    "cloud",
    "field",
    "lamp",
    "door",
    "tree",
    "road",
    "wind",
    "salt",
    "iron",
    "wool",
    "rain",
    "boat",
    "hill",
]


def question(chance):
    return " ".join(chance.choices(WORDS, k=50))


def first_token_ms(api, seed, requests=15):
    """The median for one client, who pauses for up to a second between short answers."""
    chance, times = random.Random(seed), []
    for _ in range(requests):
        time.sleep(chance.random())
        text, start = question(random), time.perf_counter()
        chunks = iter(api.chat(text, stream=True, max_tokens=16, ignore_eos=True))
        next(chunks)
        times.append(time.perf_counter() - start)
        list(chunks)
    return 1000 * statistics.median(times)


def beside_a_batch(api, seed):
    bodies = [
        chat_body(api.model, question(random), max_tokens=32, ignore_eos=True) for _ in range(2000)
    ]
    batch = start_batch(api.client, lines_of(bodies))
    before = batch_when(api.client, batch, lambda now: now.request_counts.completed >= 32)
    start, median = time.perf_counter(), first_token_ms(api, seed)
    lines = (
        api.client.batches.cancel(batch.id).request_counts.completed
        - before.request_counts.completed
    )
    print(f"  meanwhile the batch ran {lines / (time.perf_counter() - start):.1f} lines a second")
    batch_when(api.client, batch)
    return median


def latency():
    with served(models.SMOL, "--engine=hf") as api:
        contenders = {
            "alone": partial(first_token_ms, api),
            "beside a batch": partial(beside_a_batch, api),
        }
        in_turn("Live requests' median time to first token (target: at most 1.5)", "ms", contenders)


def memory():
    """Each size gets a new gateway, and each line has a kilobyte."""
    peaks = []
    for lines in (5000, 50_000):
        with corral_gateway("--token-interval=0.001") as api:
            content = lines_of(
                chat_body("m", question(random) * 4, max_tokens=8) for _ in range(lines)
            )
            idle, growth, start = megabytes(api), memory_growth(api.process), time.perf_counter()
            batch = batch_when(api.client, start_batch(api.client, content), seconds=3000)
            results = api.client.files.content(batch.output_file_id).content
            assert results.count(b"\n") == lines
            rate = lines / (time.perf_counter() - start)
            peaks.append(idle + growth() / 1e6)
            print(
                f"{lines} lines, {len(content) / 1e6:.0f} MB, {rate:.0f} lines a second: "
                f"the gateway's peak is {peaks[-1]:.0f} MB, from {idle:.0f} idle"
            )
    print(f"ratio of the peaks: {peaks[1] / peaks[0]:.2f}")


def cpu():
    with Cluster() as cluster:
        worker, apis = cluster.worker(PACE), (cluster.gateway(), cluster.gateway("--database=none"))
        for api in apis:
            ready(api, worker)
        compare(
            "a request", partial(per_request, requests=320), *apis, "with no database", rounds=30
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("latency", "memory", "cpu"):
        {"latency": latency, "memory": memory, "cpu": cpu}[name]()
