"""Corral and `vllm serve` in turn, on the same prompts: python -m benchmarks.engines [MODEL...]"""

import contextlib
import functools
import os
import random
import statistics
import sys
import time

from benchmarks import chart
from benchmarks.load import measure, tokens_per_second
from benchmarks.peers import vllm_serve
from harness import models
from harness.api import served
from harness.cluster import Cluster, ready
from harness.programs import vllm_worker

ROUNDS = int(os.environ.get("ROUNDS", "3"))
PEER = "vllm serve"
WORK = {
    "1 client": {"clients": 1, "rounds": 2},
    "16 clients": {"clients": 16, "rounds": 1},
    "2,000-token prompts, 1 client": {"clients": 1, "rounds": 1, "prompt_words": 1800},
}


@contextlib.contextmanager
def corral_on_vllm(model):
    with Cluster() as cluster:
        api, flags = cluster.gateway(), ["--name=m", "--max-context=4096"]
        ready(
            api,
            cluster.enter_context(vllm_worker(model, f"--controller={cluster.urls[0]}", *flags)),
        )
        yield api


SERVERS = {PEER: vllm_serve, "Corral, HF": served, "Corral, vLLM": corral_on_vllm}


def in_turn(title, unit, contenders):
    """Each contender's median. It takes a seed, which is the same for all within a round."""
    runs = {name: [] for name in contenders}
    for number in range(ROUNDS):
        seed = random.getrandbits(32)
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            runs[name].append(contenders[name](seed))
    medians = {name: statistics.median(values) for name, values in runs.items()}
    print(f"\n{title}")
    for name, values in runs.items():
        ratios = ", ".join(f"{a / b:.2f}" for a, b in zip(values, runs[PEER], strict=True))
        versus = f"ratio {medians[name] / medians[PEER]:.2f}; rounds {ratios}" * (name != PEER)
        print(f"  {name:<14}{medians[name]:8.1f} {unit}  {versus}", flush=True)
    return medians


def seconds_to_first_answer(start, model, _seed):
    began = time.perf_counter()
    with start(model) as api:
        api.say(max_tokens=1)
        return time.perf_counter() - began


def throughput(api, work, seed):
    return tokens_per_second(api, seed=seed, **work)


def warm_against_cold(api):
    """Turn 10 of a chat, and a prompt of that length which no cache has seen."""
    warm = measure(api, chats=ROUNDS, turns=10, prompt_words=145, max_tokens=32)
    cold = measure(api, chats=ROUNDS, prompt_words=1800, max_tokens=1)
    warm, cold = warm["first_token_ms_by_turn"][-1]["p50"], cold["first_token_ms"]["p50"]
    print(f"\nFirst token: turn 10 {warm:.0f} ms, cold {cold:.0f} ms, ratio {warm / cold:.3f}")


def compare(model, *, in_full):
    models.checkpoint(model).fetch_weights()
    starts = {name: SERVERS[name] for name in list(SERVERS)[: 3 if in_full else 2]}
    with contextlib.ExitStack() as stack:
        apis = {name: stack.enter_context(start(model)) for name, start in starts.items()}
        for api in apis.values():
            tokens_per_second(api, clients=2, rounds=1, max_tokens=8)
        figures = {
            label: in_turn(
                f"{model}, {label}",
                "tokens/s",
                {name: functools.partial(throughput, api, work) for name, api in apis.items()},
            )
            for label, work in WORK.items()
        }
        if in_full:
            warm_against_cold(apis["Corral, HF"])
    if in_full:
        timed = {
            name: functools.partial(seconds_to_first_answer, starts[name], model)
            for name in list(starts)[:2]
        }
        in_turn("Start to first answer", "s", timed)
    return figures


if __name__ == "__main__":
    chosen = sys.argv[1:] or [models.SMOL, models.GRANITE]
    results = {model: compare(model, in_full=model == models.SMOL) for model in chosen}
    if not sys.argv[1:]:
        chart.draw(results, [PEER, "Corral, HF"], "docs/speed.png")
