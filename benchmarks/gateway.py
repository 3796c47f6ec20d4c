"""The gateway's CPU time and memory, against vllm-router: python -m benchmarks.gateway"""

import contextlib
import statistics

import psutil

from benchmarks.load import measure
from benchmarks.peers import vllm_router
from harness.cluster import Cluster, ready

INTERVAL = 0.02


@contextlib.contextmanager
def corral_gateway(*worker_flags):
    with Cluster() as cluster:
        api = cluster.gateway()
        ready(api, cluster.worker(*worker_flags))
        yield api


def cpu_seconds(process):
    return sum(psutil.Process(process.popen.pid).cpu_times()[:2])


def megabytes(api):
    return psutil.Process(api.process.popen.pid).memory_info().rss / 1e6


def microseconds_for_each(unit, api, **workload):
    before = cpu_seconds(api.process)
    report = measure(api, **workload)
    return (cpu_seconds(api.process) - before) / report[unit] * 1e6


def per_token(api, streams=64, tokens=256):
    return microseconds_for_each(
        "output_tokens", api, clients=streams, chats=streams, max_tokens=tokens
    )


def per_request(api, words=1000, requests=1000):
    return microseconds_for_each(
        "requests", api, clients=16, chats=requests, prompt_words=words, max_tokens=1
    )


def main(rounds=5):
    with (
        corral_gateway(f"--token-interval={INTERVAL}") as corral,
        vllm_router(INTERVAL) as router,
    ):
        print(f"gateway memory, one model, idle: {megabytes(corral):.0f} MB")
        for cost in (per_token, per_request):
            runs = [(cost(corral), cost(router)) for _ in range(rounds)]
            ours, theirs = map(statistics.median, zip(*runs, strict=True))
            print(
                f"CPU {cost.__name__.replace('_', ' ')}: Corral {ours:.1f} µs, "
                f"vllm-router {theirs:.1f} µs, ratio {ours / theirs:.2f}; "
                f"rounds {', '.join(f'{a / b:.2f}' for a, b in runs)}"
            )


if __name__ == "__main__":
    main()
