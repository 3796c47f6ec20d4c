"""What the biggest requests within the limits cost others: python -m benchmarks.isolation

Each request goes to a gateway at a tenth of its size and at its whole size, while a stream of 50
tokens a second runs beside it. Its workers make up their answers at once.
"""

import base64
import multiprocessing
import random
import sys
import time

import msgspec

from harness.api import Api
from harness.cluster import Cluster, ready
from harness.models import GRANITE, MINILM
from harness.processes import cpu_seconds, memory_growth

INSTANT_WORKER = [sys.executable, "-m", "benchmarks.instant_worker"]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# A case takes its size in tenths of the whole. This is a tenth of 30 MB.
TENTH = 3_000_000


def chinese(size):
    return "".join(random.Random(0).choices("的一是不了人我在有他这中大来上国", k=size // 3))


def noise(size):
    return base64.b64encode(random.Random(0).randbytes(size * 3 // 4)).decode()


def said(text):
    return [{"role": "user", "content": text}]


def tools(count):
    return [{"type": "function", "function": {"name": f"f{n}"}} for n in range(count)]


def allowed_tools(count):
    listed = [{"type": "function", "name": f"f{n}"} for n in range(count)]
    choice = {"type": "allowed_tools", "tools": listed}
    return "/v1/responses", {
        "input": "Hi",
        "max_output_tokens": 1,
        "tools": listed,
        "tool_choice": choice,
    }


def echo(tokens, **fields):
    return COMPLETIONS, {"prompt": [500] * tokens, "echo": True, "max_tokens": 1, **fields}


THOUGHT = {"type": "reasoning", "summary": [{"text": "a" * 3000}]}
LOGPROBS = {"ignore_eos": True, "top_logprobs": 20}
CASES = {
    "chat, 30 MB of Chinese": lambda k: (CHAT, {"messages": said(chinese(k * TENTH))}),
    "chat, 600,000 markers": lambda k: (CHAT, {"messages": said("<|end_of_text|>" * k * 60_000)}),
    "count, 30 MB of Chinese": lambda k: ("/tokenlen", {"inputs": [said(chinese(k * TENTH))]}),
    "count, 30 MB of base64": lambda k: ("/tokenlen", {"inputs": [said(noise(k * TENTH))]}),
    "count, 30 MB of spaces": lambda k: ("/tokenlen", {"inputs": [said(" " * k * TENTH + "a")]}),
    "tokenize, 30 MB of base64": lambda k: ("/tokenize", {"prompt": noise(k * TENTH)}),
    "detokenize, 2 million ids": lambda k: ("/detokenize", {"tokens": [500] * k * 200_000}),
    "count, 10,000 messages": lambda k: ("/tokenlen", {"inputs": [said("Hi") * k * 1000]}),
    "chat, 500,000 unknown fields": lambda k: (
        CHAT,
        {"messages": said("Hi"), "max_tokens": 1} | {f"x{n}": 1 for n in range(k * 50_000)},
    ),
    "chat, 90,000 tools": lambda k: (
        CHAT,
        {"messages": said("Hi"), "max_tokens": 1, "tools": tools(k * 9000)},
    ),
    "response, 60,000 allowed tools": lambda k: allowed_tools(k * 6000),
    "count, 10,000 reasoning items": lambda k: (
        "/v1/responses/input_tokens",
        {
            "input": [
                *said("Hi"),
                *[THOUGHT] * (k * 1000 - 2),
                {"role": "assistant", "content": "Hi"},
            ]
        },
    ),
    "chat, 100,000 biases, n=128": lambda k: (
        CHAT,
        {"messages": said("Hi"), "max_tokens": 1, "n": 128}
        | {"logit_bias": {str(n): 1 for n in range(k * 10_000)}},
    ),
    "10,000 prompts of 3 kB": lambda k: (
        COMPLETIONS,
        {"prompt": [noise(3000)] * k * 1000, "max_tokens": 1},
    ),
    "echo, n=128, 30,000 tokens": lambda k: echo(k * 3000, n=128),
    "echo, n=24, 4,000 tokens, 20 logprobs": lambda k: echo(k * 400, n=24, logprobs=20),
    "the same, streamed": lambda k: echo(k * 400, n=24, logprobs=20, stream=True),
    "echo, 30,000 tokens, 20 logprobs": lambda k: echo(k * 3000, logprobs=20),
    "chat, n=128, 750 tokens, 20 logprobs": lambda k: (
        CHAT,
        {"messages": said("Hi"), "n": 128, "max_tokens": k * 75, "logprobs": True, **LOGPROBS},
    ),
    "response, 30,000 tokens, 20 logprobs": lambda k: (
        "/v1/responses",
        {"input": "Hi", "max_output_tokens": k * 3000, "stream": True, **LOGPROBS}
        | {"include": ["message.output_text.logprobs"]},
    ),
    "choose, 1,000 options, 30,000 tokens": lambda k: (
        "/v1/choose",
        {"prompt": " a" * k * 3000, "options": [f" {n}" for n in range(1000)]},
    ),
    "10,000 embeddings of 4,096": lambda k: (
        "/v1/embeddings",
        {"model": "embedder", "input": ["Hi"] * k * 1000},
    ),
}


def watch_a_stream(url, pipe):
    """Send the longest pause since the last question, whenever asked."""
    body, last, longest = {"model": "m", "prompt": "Hi", "stream": True}, None, 0
    while True:
        with Api(url).http.stream("POST", COMPLETIONS, json=body | {"ignore_eos": True}) as reply:
            for _ in reply.iter_raw():
                now = time.perf_counter()
                longest, last = max(longest, now - (last or now)), now
                if pipe.poll():
                    pipe.recv()
                    pipe.send(longest)
                    longest = 0
        last = None


def measure(api, pipe, path, body):
    """The status, the gateway's CPU seconds and memory growth, and the stream's longest pause."""
    content = msgspec.json.encode({"model": "big"} | body)
    pipe.send(None), pipe.recv()
    growth, before = memory_growth(api.process), cpu_seconds(api.process)
    with api.http.stream("POST", path, content=content) as reply:
        for _ in reply.iter_raw():
            pass
    time.sleep(0.2)  # Freeing the request is part of its cost.
    pipe.send(None)
    return reply.status_code, cpu_seconds(api.process) - before, growth(), pipe.recv()


def main():
    with Cluster() as cluster:
        api, flags = cluster.gateway(), ["--controller", cluster.urls[0], "--engine=synthetic"]
        workers = [
            cluster.start("worker", model, f"--name={name}", *flags, program=INSTANT_WORKER)
            for name, model in {"big": GRANITE, "embedder": MINILM}.items()
        ]
        ready(api, cluster.worker(), *workers)
        pipe, far_end = multiprocessing.Pipe()
        watcher = multiprocessing.Process(target=watch_a_stream, args=[api.url, far_end])
        watcher.start()
        cluster.callback(watcher.kill)
        print("| request | status | CPU | ratio to a tenth | memory | longest pause |")
        for name, case in CASES.items():
            if all(word in name for word in sys.argv[1:]):
                _, tenth, _, _ = measure(api, pipe, *case(1))
                status, cpu, memory, pause = measure(api, pipe, *case(10))
                print(
                    f"| {name} | {status} | {cpu:.1f} s | {cpu / tenth:.1f} | "
                    f"{memory / 1e6:.0f} MB | {pause * 1e3:.0f} ms |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
