"""Streams on synthetic workers while everything but the gateway is killed, frozen or restarted."""

import asyncio
import itertools
import json
import signal
from collections import Counter

import aiohttp

from harness.cluster import Cluster, metric, ready, recited
from harness.processes import CORRAL

TOKENS = 60
PACE = "--token-interval=0.02"


def run_chaos(streams, clients, program=CORRAL):
    """How the streams ended, what was done to the fleet, and how many streams moved."""
    with Cluster(redis=True, program=program) as cluster:
        api = cluster.gateway()
        workers = ready(api, *(cluster.worker(PACE) for _ in range(4)))
        havoc = Counter()

        async def disturb(victim, how):
            if victim == "worker":
                process = workers.pop(next(iter(workers)))
                process.popen.send_signal(how)
                workers.update(await asyncio.to_thread(ready, api, cluster.worker(PACE)))
                if how == signal.SIGSTOP:
                    await asyncio.sleep(4)
                    process.popen.kill()
            else:
                (cluster.redis if victim == "redis" else cluster.controllers[0]).stop(how)
                await asyncio.sleep(1)
                await asyncio.to_thread(
                    cluster.start_redis if victim == "redis" else cluster.start_controller
                )

        async def main():
            load = asyncio.create_task(
                stream_many(
                    api.url,
                    streams,
                    clients,
                    lambda number: number < streams or len(havoc) < len(plan),
                )
            )
            for victim, how in itertools.cycle(plan):
                await asyncio.sleep(0.5)
                if load.done():
                    return load.result()
                await disturb(victim, how)
                havoc[f"{victim} {how.name}"] += 1
            raise AssertionError

        kill = signal.SIGKILL
        plan = [
            ("worker", kill),
            ("controller", kill),
            ("worker", signal.SIGSTOP),
            ("redis", kill),
            ("worker", signal.SIGTERM),
        ]
        return asyncio.run(main()), havoc, metric(api, "corral_resumes_total")


async def stream_many(url, streams, clients, keep_going=None, tokens=TOKENS):
    """That many, or as many as `keep_going` wants, up to 50 times that."""
    expected, outcomes, numbers = recited(tokens), Counter(), iter(range(50 * streams))

    async def client(session):
        for number in numbers:
            if not (keep_going(number) if keep_going else number < streams):
                return
            body = {"messages": [{"role": "user", "content": str(number)}], "max_tokens": tokens}
            body |= {"model": "m", "stream": True, "stream_options": {"include_usage": True}}
            async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                events = [
                    json.loads(line[6:])
                    async for line in response.content
                    if line.startswith(b"data: {")
                ]
            if response.status != 200 or "error" in events[-1]:
                outcomes[f"failed: {events[-1:] or response.status}"] += 1
                continue
            text = "".join(
                choice["delta"].get("content", "")
                for event in events
                for choice in event["choices"]
            )
            outcomes[
                "whole"
                if (text, events[-1]["usage"]["completion_tokens"]) == (expected, tokens)
                else "corrupt"
            ] += 1

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers={"x-api-key": "unused"}
    ) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return outcomes
