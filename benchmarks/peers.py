"""The servers that Corral is measured against, each started as its own manual says."""

import contextlib
import sys
from pathlib import Path

from harness.api import Api
from harness.processes import Process, free_port, wait_until
from harness.programs import VLLM_CPU_ENV, program


@contextlib.contextmanager
def _serving(model, port, *arguments, **options):
    with Process(*arguments, "--host=127.0.0.1", f"--port={port}", **options) as process:
        api = Api(f"http://127.0.0.1:{port}", model)
        api.process = process

        def answers():
            assert process.popen.poll() is None, process.output
            return api.http.get("/health").is_success

        wait_until(answers, 600)
        yield api


def vllm_serve(model, dtype="float32"):
    return _serving(
        model,
        free_port(),
        *("serve", model, f"--dtype={dtype}", "--enforce-eager", "--max-model-len=4096"),
        program=[program("vllm", Path(sys.prefix) / "vllm/bin")],
        env=VLLM_CPU_ENV | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"},
    )


@contextlib.contextmanager
def vllm_router(interval):
    """In front of a backend that emits a token every `interval` seconds for each stream."""
    backend = [sys.executable, "-m", "benchmarks.paced_backend"]
    with (
        _serving("m", free_port(), f"--interval={interval}", program=backend) as behind,
        _serving(
            "m",
            free_port(),
            *("--worker-urls", behind.url, "--worker-startup-check-interval=1"),
            *("--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"),
            program=[program("vllm-router", Path(sys.prefix) / "router/bin")],
        ) as api,
    ):
        yield api
