"""Time to first token in multi-turn chats, by routing policy: python -m benchmarks.routing"""

import statistics
import time

from corral.bench.driver import prose
from harness.cluster import Cluster, ready

CHATS, TURNS = 7, 4


def median_wait(api):
    """The chats grow to about 4,400 tokens together. Each worker's cache holds 3,000."""
    chats, waits = [[{"role": "user", "content": prose(410)}] for _ in range(CHATS)], []
    for _ in range(TURNS):
        for messages in chats:
            start = time.perf_counter()
            chunks = api.chat(messages, stream=True, max_tokens=8)
            waits.append(time.perf_counter() - start)  # The headers come with the first token.
            answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            messages.append({"role": "assistant", "content": answer})
            messages.append({"role": "user", "content": prose(30)})
    return statistics.median(waits)


with Cluster() as cluster:
    workers = [
        cluster.worker("--threads=1", "--engine-arg=kv_cache_tokens=3000", engine="hf")
        for _ in range(2)
    ]
    waits = {}
    for policy in ("round-robin", "prefix"):
        api = cluster.gateway(f"--routing={policy}")
        ready(api, *workers)
        waits[policy] = median_wait(api)
print(", ".join(f"{policy}: {wait * 1e3:.0f} ms" for policy, wait in waits.items()))
print(f"ratio {waits['prefix'] / waits['round-robin']:.2f}")
