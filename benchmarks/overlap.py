"""Whether the host's work hides behind a GPU's step: python -m benchmarks.overlap"""

import os
import re
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from benchmarks.load import measure
from benchmarks.overhead import THIN
from benchmarks.rounds import ROUNDS
from harness.cluster import Cluster, ready
from harness.random_models import make_random, trained_tokenizer

CLIENTS, STEP_SECONDS, TARGET = 256, 0.010, 0.9
# An H100's sizes.
ARGUMENTS = [
    "attention=triton",
    "draft_tokens=0",
    "max_num_seqs=1024",
    "max_num_batched_tokens=8192",
]


def busy_shares(folder, overlaps):
    """Streamed chats through a gateway, at about 1,000 tokens of context."""
    flags = [f"--engine-arg={each}" for each in [*ARGUMENTS, f"async_scheduling={overlaps}"]]
    (token,) = trained_tokenizer().encode(" the")
    with Cluster(env={"TRITON_INTERPRET": "1", "TOKEN": str(token)}) as cluster:
        api, program = cluster.gateway(), [sys.executable, "-m", "benchmarks.stand_in_worker"]
        worker = cluster.worker(
            "--device=cpu", "--threads=1", *flags, model=folder, engine="hf", program=program
        )
        ready(api, worker)
        # Real clients take no time from the worker's cores. On Linux this lowers one thread alone.
        with ThreadPoolExecutor(1, initializer=os.nice, initargs=[19]) as clients:
            work = {"clients": CLIENTS, "chats": CLIENTS, "prompt_words": 600, "max_tokens": 700}
            for _ in range(ROUNDS):
                clients.submit(measure, api, **work).result()
        return [float(share) for share in re.findall(r"Busy share (\S+)", worker.output)]


if __name__ == "__main__":
    print(
        f"The share of time in which a step of {STEP_SECONDS * 1000:g} ms runs, {CLIENTS} clients"
    )
    with tempfile.TemporaryDirectory() as folder:
        make_random(folder, "llama", **THIN)
        for overlaps in True, False:
            shares = busy_shares(folder, overlaps)
            share = statistics.harmonic_mean(shares)
            line = f"  async_scheduling={overlaps}: {share:.2f}"
            line += f"; windows {min(shares):.2f} to {max(shares):.2f}"
            if overlaps:
                line += f"; target {TARGET} {'met' if share >= TARGET else 'MISSED'}"
            print(line, flush=True)
