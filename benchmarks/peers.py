"""The fleets and routers that benchmarks compare. `harness.servers` has vLLM and llama.cpp."""

import contextlib
import sys
from pathlib import Path

from harness.cluster import Cluster, ready
from harness.processes import free_port
from harness.programs import program, vllm_worker
from harness.servers import serving


@contextlib.contextmanager
def corral_on_vllm(model, *flags):
    with Cluster() as cluster:
        api, flags = cluster.gateway(), ["--name=m", "--max-context=4096", *flags]
        ready(
            api,
            cluster.enter_context(vllm_worker(model, f"--controller={cluster.urls[0]}", *flags)),
        )
        yield api


@contextlib.contextmanager
def vllm_router(interval):
    """In front of a backend that emits a token every `interval` seconds for each stream."""
    backend = [sys.executable, "-m", "benchmarks.paced_backend"]
    with (
        serving("m", free_port(), f"--interval={interval}", program=backend) as behind,
        serving(
            "m",
            free_port(),
            *("--worker-urls", behind.url, "--worker-startup-check-interval=1"),
            *("--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"),
            program=[program("vllm-router", Path(sys.prefix) / "router/bin")],
        ) as api,
    ):
        yield api
