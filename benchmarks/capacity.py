"""What one gateway process holds, and its memory over time: python -m benchmarks.capacity"""

import asyncio
import resource

from benchmarks.gateway import megabytes
from harness.chaos import stream_many
from harness.cluster import Cluster, ready

resource.setrlimit(resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


async def hold_streams(api):
    load, most = asyncio.create_task(stream_many(api.url, 1000, clients=1000, tokens=100)), 0
    while not load.done():
        most = max(most, (await asyncio.to_thread(api.load))[0])
        await asyncio.sleep(0.5)
    print(f"{most} streams at once: {dict(load.result())}; {megabytes(api):.0f} MB")


with Cluster() as cluster:
    api = cluster.gateway()
    slow = cluster.worker("--token-interval=0.1", "--max-waiting=1000")
    ready(api, slow)
    print(f"idle: {megabytes(api):.0f} MB")
    asyncio.run(hold_streams(api))
    slow.stop()
    ready(api, cluster.worker("--token-interval=0"))
    for round_number in range(1, 6):
        outcomes = asyncio.run(stream_many(api.url, 20_000, clients=64, tokens=2))
        print(f"after {round_number * 20_000:,} requests: {megabytes(api):.1f} MB {dict(outcomes)}")
