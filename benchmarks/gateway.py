"""The gateway's CPU time and memory, against vllm-router: python -m benchmarks.gateway"""

import contextlib
import statistics
import sys

import psutil

from benchmarks.load import measure
from benchmarks.peers import vllm_router
from harness.cluster import Cluster, ready
from harness.processes import cpu_seconds

INTERVAL = 0.02
PACE = f"--token-interval={INTERVAL}"
WITHOUT_DIRECT_WRITES = [
    sys.executable,
    "-c",
    "from corral.cli import main; from corral.gateway.http.sse import EventStream; "
    "EventStream._write_directly = None; main()",
]


@contextlib.contextmanager
def corral_gateway(*worker_flags, program=None):
    with Cluster() as cluster:
        api = cluster.gateway(program=program)
        ready(api, cluster.worker(*worker_flags))
        yield api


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


def compare(unit, cost, ours, theirs, name, rounds=5):
    """Print a cost beside a peer's, as medians. The two take turns to go first."""
    runs = []
    for number in range(rounds):
        costs = {api: cost(api) for api in [ours, theirs][:: -1 if number % 2 else 1]}
        runs.append((costs[ours], costs[theirs]))
    own, other = map(statistics.median, zip(*runs, strict=True))
    low, ratio, high = statistics.quantiles([a / b for a, b in runs], n=4, method="inclusive")
    print(
        f"CPU for {unit}: Corral {own:.1f} µs, {name} {other:.1f} µs; "
        f"ratio {ratio:.2f}, and {low:.2f} to {high:.2f} in the middle half of the rounds"
    )


def main():
    with corral_gateway(PACE) as corral, vllm_router(INTERVAL) as router:
        print(f"gateway memory, one model, idle: {megabytes(corral):.0f} MB")
        compare("a token", per_token, corral, router, "vllm-router")
        compare("a request", per_request, corral, router, "vllm-router")
        with corral_gateway(PACE, program=WITHOUT_DIRECT_WRITES) as plain:
            compare("a token", per_token, corral, plain, "without direct writes")


if __name__ == "__main__":
    main()
