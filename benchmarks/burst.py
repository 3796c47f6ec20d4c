"""2,000 background responses at once, beside another key: python -m benchmarks.burst"""

import asyncio
import random
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks.batches import question
from benchmarks.gateway import megabytes
from harness import models
from harness.api import Api, served
from harness.bursts import send_at_once
from harness.processes import memory_growth

RESPONSES, TOKENS, ALONE = 2000, 4, 40


def burst(url, model):
    bodies = [
        {"model": model, "input": f"Say {n}.", "max_output_tokens": TOKENS, "background": True}
        for n in range(RESPONSES)
    ]
    began = time.perf_counter()
    replies = asyncio.run(send_at_once(f"{url}/v1/responses", "ann", bodies))
    return replies, time.perf_counter() - began


def live_round(api):
    """Store a file and ask a question, which must both succeed. Return the first token's time."""
    api.client.files.create(file=b"{}", purpose="batch")
    time.sleep(random.random())
    text, began = question(random), time.perf_counter()
    chunks = iter(api.chat(text, stream=True, max_tokens=4, ignore_eos=True))
    next(chunks)
    waited = time.perf_counter() - began
    list(chunks)
    return 1000 * waited


def charged(api):
    return sum(row["requests"] for row in api.http.get("/usage").json()["rows"])


def main():
    with (
        tempfile.TemporaryDirectory() as data,
        served(
            models.SMOL,
            "--engine=hf",
            "--api-key=ann",
            "--api-key=bob",
            env={"XDG_DATA_HOME": data},
        ) as api,
        ProcessPoolExecutor(1, get_context("spawn")) as sender,
    ):
        ann, bob = (Api(api.url, api.model, key) for key in ("ann", "bob"))
        sender.submit(time.sleep, 0).result()
        alone = [live_round(bob) for _ in range(ALONE)]
        idle, growth, began = megabytes(api), memory_growth(api.process), time.perf_counter()
        sending, arriving, running = sender.submit(burst, api.url, api.model), [], []
        while not sending.done():
            arriving.append(live_round(bob))
        replies, seconds = sending.result()
        accepted = [reply["id"] for status, reply in replies if status == 200]
        while charged(ann) < len(accepted):
            running.append(live_round(bob))
        total, peak = time.perf_counter() - began, idle + growth() / 1e6
        alone += [live_round(bob) for _ in range(ALONE)]
        ends = Counter(ann.client.responses.retrieve(each).status for each in accepted)
        assert charged(ann) == len(accepted) and ends.keys() <= {"completed", "incomplete"}

    print(f"replies: {dict(Counter(status for status, _ in replies))}, the last in {seconds:.0f} s")
    print(f"all {len(accepted)} ran and were charged once, in {total:.0f} s")
    print(f"the gateway's peak memory: {peak:.0f} MB, from {idle:.0f} idle")
    print("live requests' time to first token (target: a median of at most 1.5 times), none failed")
    phases = {"alone": alone, "arriving": arriving, "running": running, "both": arriving + running}
    for name, times in phases.items():
        median = statistics.median(times)
        ratio = median / statistics.median(alone)
        print(
            f"  {name}: {len(times)}, median {median:.0f} ms ({ratio:.2f}), most {max(times):.0f}"
        )


if __name__ == "__main__":
    main()
