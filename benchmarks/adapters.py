"""What LoRA adapters cost in speed and memory: python -m benchmarks.adapters [hf] [vllm]"""

import functools
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.peers import corral_on_vllm
from benchmarks.rounds import in_turn
from corral.bench.driver import prose
from corral.model.lora import WEIGHTS_FILE
from harness.adapters import make_adapter
from harness.api import served
from harness.models import SMOL

CLIENTS, ADAPTERS = 16, 8
# The first is what peft makes by default. The others are for all linear layers.
KINDS = {
    "r8-qv": {"rank": 8, "target_modules": ["q_proj", "v_proj"]},
    "r8": {"rank": 8},
    "r16": {"rank": 16},
    "r16-bf16": {"rank": 16, "dtype": "bfloat16"},
}
# One is enough: on a CPU, vLLM is slow with adapters, and alike for all of these.
VLLM_KIND = "r16-bf16"
# Without drafts, because how often a random adapter repeats itself would decide the ratio.
SERVERS = {
    "hf": functools.partial(served, SMOL, "--engine=hf", "--engine-arg=draft_tokens=0"),
    "vllm": functools.partial(corral_on_vllm, SMOL),
}


def speed(api, names, seed, max_tokens=64):
    """Tokens a second, with the time of about 80 prompt tokens that differ for each request."""
    rng = random.Random(seed)
    requests = [(names[client % len(names)], prose(50, rng)) for client in range(CLIENTS)]
    fields = {"max_tokens": max_tokens, "ignore_eos": True}
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        replies = list(pool.map(lambda it: api.chat(it[1], model=it[0], **fields), requests))
    return sum(reply.usage.completion_tokens for reply in replies) / (time.perf_counter() - start)


def resident_bytes():
    """Of all the server's processes."""
    return sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))


def memory_for_each(api, names):
    """What the first use of an adapter adds. The requests are too short to fill any cache."""
    before = resident_bytes()
    for name in names:
        api.complete("Hi", model=name, max_tokens=1)
    return (resident_bytes() - before) / len(names)


def compare(engine, kind, folders):
    flags = [f"--lora={folder.name}={folder}" for folder in folders]
    names, size = [folder.name for folder in folders], (folders[0] / WEIGHTS_FILE).stat().st_size
    with SERVERS[engine](*flags) as api:
        api.complete("Hi", max_tokens=1)
        added = memory_for_each(api, names)
        speed(api, names, seed=0, max_tokens=2)
        contenders = {
            "the base": functools.partial(speed, api, [api.model]),
            f"{ADAPTERS} adapters": functools.partial(speed, api, names),
        }
        title = f"{SMOL} on {engine}, {CLIENTS} clients, adapters {kind}"
        in_turn(title, "tokens/s", contenders, 0.8 if engine == "hf" else None)
    print(
        f"  an adapter of {size / 1e6:.1f} MB adds {added / 1e6:.1f} MB; "
        f"ratio {added / size:.2f}; target 2 {'met' if added <= 2 * size else 'MISSED'}"
    )


if __name__ == "__main__":
    for kind, config in KINDS.items():
        with tempfile.TemporaryDirectory() as root:
            folders = [
                make_adapter(Path(root) / f"tuned-{seed}", SMOL, seed=seed, **config)
                for seed in range(ADAPTERS)
            ]
            for engine in sys.argv[1:] or SERVERS:
                if engine == "hf" or kind == VLLM_KIND:
                    compare(engine, kind, folders)
