"""Corral and `vllm serve` in turn, on the same prompts: python -m benchmarks.engines [MODEL...]"""

import contextlib
import functools
import shutil
import sys
import time

from benchmarks import chart
from benchmarks.load import measure, tokens_per_second
from benchmarks.peers import corral_on_vllm
from benchmarks.rounds import ROUNDS, in_turn, throughput_in_turn
from harness import models
from harness.api import served
from harness.servers import llama_server, vllm_serve

PEER, UNDRAFTED = "vllm serve", "Corral, HF, no drafts"
WORK = {
    "1 client": {"clients": 1, "rounds": 2, "target": 2.0},
    "16 clients": {"clients": 16, "rounds": 1, "target": 1.5},
    "2,000-token prompts, 1 client": {"clients": 1, "rounds": 1, "prompt_words": 1800},
}


SERVERS = {
    PEER: vllm_serve,
    "Corral, HF": served,
    # A small greedy model repeats itself, which flatters drafting.
    UNDRAFTED: lambda model: served(model, "--engine-arg=draft_tokens=0"),
}
SMOL_SERVERS = SERVERS | {"Corral, vLLM": corral_on_vllm}
if shutil.which("llama-server"):
    SMOL_SERVERS["llama.cpp, Q8_0"] = llama_server


def seconds_to_first_answer(start, model, _seed):
    began = time.perf_counter()
    with start(model) as api:
        api.say(max_tokens=1)
        return time.perf_counter() - began


def warm_against_cold(api):
    """Turn 10 of a chat, and a prompt of that length which no cache has seen."""
    warm = measure(api, chats=ROUNDS, turns=10, prompt_words=145, max_tokens=32)
    cold = measure(api, chats=ROUNDS, prompt_words=1800, max_tokens=1)
    warm, cold = warm["first_token_ms_by_turn"][-1]["p50"], cold["first_token_ms"]["p50"]
    print(f"\nFirst token: turn 10 {warm:.0f} ms, cold {cold:.0f} ms, ratio {warm / cold:.3f}")


def compare(model, *, in_full):
    models.checkpoint(model).fetch_weights()
    starts = SMOL_SERVERS if in_full else SERVERS
    with contextlib.ExitStack() as stack:
        apis = {name: stack.enter_context(start(model)) for name, start in starts.items()}
        for api in apis.values():
            tokens_per_second(api, clients=2, rounds=1, max_tokens=8)
        figures = {
            label: throughput_in_turn(f"{model}, {label}", apis, **work)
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
        chart.draw(results, [PEER, UNDRAFTED, "Corral, HF"], "docs/speed.png")
