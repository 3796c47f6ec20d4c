"""Corral and `vllm serve` in turn, on the same prompts: python -m benchmarks.engines [MODEL...]"""

import contextlib
import shutil
import sys
import time

import torch

from benchmarks import chart
from benchmarks.load import measure, tokens_per_second
from benchmarks.rounds import ROUNDS, throughput_in_turn
from corral.model.weights import fetch_weights
from harness import models
from harness.api import served
from harness.servers import llama_server, vllm_serve

# Without its instructions, bfloat16 is slower than float32 for both.
BEST_DTYPE = "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"
WORK = {
    "1 client": {"clients": 1, "rounds": 2},
    "16 clients": {"clients": 16, "rounds": 1},
    "2,000-token prompts, 1 client": {"clients": 1, "rounds": 1, "prompt_words": 1800},
}
TARGETS = {"1 client": 2.0, "16 clients": 1.2}
BEST_PEER = "vllm serve, at its best"


def vllm(*flags):
    return lambda model: vllm_serve(model, f"--dtype={BEST_DTYPE}", *flags)


def undrafted(dtype):
    """A small greedy model repeats itself, which flatters drafting."""
    return lambda model: served(model, f"--dtype={dtype}", "--engine-arg=draft_tokens=0")


PEERS = {"vllm serve, eager": vllm(), "vllm serve, compiled": vllm("--no-enforce-eager")}
OURS = {f"Corral, {dtype}": undrafted(dtype) for dtype in ("float32", BEST_DTYPE)}
OTHERS = {"Corral, with drafts": served}
if shutil.which("llama-server"):
    OTHERS["llama.cpp, Q8_0"] = llama_server


def warm_against_cold(api):
    """Turn 10 of a chat, and a prompt of that length which no cache has seen."""
    warm = measure(api, chats=ROUNDS, turns=10, prompt_words=145, max_tokens=32)
    cold = measure(api, chats=ROUNDS, prompt_words=1800, max_tokens=1)
    warm, cold = warm["first_token_ms_by_turn"][-1]["p50"], cold["first_token_ms"]["p50"]
    print(f"\nFirst token: turn 10 {warm:.0f} ms, cold {cold:.0f} ms, ratio {warm / cold:.3f}")


def against_best_peer(label, speeds):
    best = speeds[BEST_PEER] = max(speeds[name] for name in PEERS)
    for name in OURS:
        line = f"  {name} against the better vLLM: {speeds[name] / best:.2f}"
        if target := TARGETS.get(label):
            line += f"; target {target} {'met' if speeds[name] / best >= target else 'MISSED'}"
        print(line, flush=True)
    return speeds


def compare(model, *, in_full):
    fetch_weights(models.checkpoint(model))
    apis, figures = {}, {}
    with contextlib.ExitStack() as stack:
        for name, start in (PEERS | OURS | (OTHERS if in_full else {})).items():
            began = time.perf_counter()
            apis[name] = stack.enter_context(start(model))
            apis[name].say(max_tokens=1)
            print(f"{name}: first answer after {time.perf_counter() - began:.0f} s", flush=True)
            tokens_per_second(apis[name], clients=16, rounds=1, max_tokens=8)
        for label, work in WORK.items():
            speeds = throughput_in_turn(f"{model}, {label}", apis, **work)
            figures[label] = against_best_peer(label, speeds)
        if in_full:
            warm_against_cold(apis["Corral, with drafts"])
    return figures


if __name__ == "__main__":
    chosen = sys.argv[1:] or [models.SMOL]
    results = {model: compare(model, in_full=model == models.SMOL) for model in chosen}
    if not sys.argv[1:]:
        chart.draw(results[models.SMOL], [BEST_PEER, *OURS], "docs/speed.png")
