"""How cost grows at ten times the streams, prompt and workers: python -m benchmarks.scaling"""

import asyncio
import resource
import statistics
import sys
import time

import uvloop

from benchmarks.gateway import corral_gateway, megabytes, per_request, per_token
from corral.cli.terminal import stop_on_signal
from corral.runtime.server import listen
from corral.settings import WorkerSettings
from corral.workers.engines.synthetic import SyntheticEngine
from corral.workers.worker import run_worker
from harness import models
from harness.cluster import MODEL, Cluster
from harness.processes import cpu_seconds, wait_until


async def host_workers(controller, count):
    """Real workers, each with its own port, link and heartbeat, but all in one process."""
    stop, settings, profile = stop_on_signal(), WorkerSettings(name=["m"]), models.profile(MODEL)
    engines = [SyntheticEngine(profile, settings) for _ in range(count)]
    async with asyncio.TaskGroup() as group:
        for engine in engines:
            # As if it had a cache, so that the router has prefixes to keep and to compare.
            engine.cache_tokens, listener = 100_000, listen()
            place = {"controllers": [controller], "listener": listener, "url": listener.url}
            group.create_task(run_worker(engine, profile, settings, stop=stop, **place))


def median(cost, *arguments, **options):
    return statistics.median(cost(*arguments, **options) for _ in range(3))


def idle_percent(*processes, seconds=10):
    before = [cpu_seconds(process) for process in processes]
    time.sleep(seconds)
    return [100 * (cpu_seconds(p) - b) / seconds for p, b in zip(processes, before, strict=True)]


def streams_and_prompts():
    with corral_gateway("--token-interval=0.05", "--max-waiting=2000") as api:
        for streams, tokens in ((100, 200), (1000, 200)):
            print(f"{streams} streams: {median(per_token, api, streams, tokens):.1f} µs a token")
    with corral_gateway() as api:
        for words in (60, 600, 6000):
            print(f"{words} words: {median(per_request, api, words):.0f} µs a request")


def workers(count):
    with Cluster() as cluster:
        api, host = cluster.gateway(), [sys.executable, "-m", "benchmarks.scaling"]
        cluster.start(cluster.urls[0], count, program=host)
        wait_until(lambda: len(api.workers()) == count, 300)
        gateway, controller = idle_percent(api.process, cluster.controllers[0])
        print(
            f"{count} workers: {median(per_request, api):.0f} µs a request, "
            f"{median(per_token, api, 200, 100):.1f} µs a token, {megabytes(api):.0f} MB; "
            f"idle, the gateway takes {gateway:.1f}% of a core and the controller {controller:.1f}%"
        )


resource.setrlimit(resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
if sys.argv[1:]:
    uvloop.run(host_workers(sys.argv[1], int(sys.argv[2])))
else:
    streams_and_prompts()
    workers(10)
    workers(100)
