"""The servers that Corral is measured against, each started as its own manual says."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

from harness.api import Api
from harness.cluster import Cluster, ready
from harness.processes import Process, free_port, wait_until
from harness.programs import VLLM_CPU_ENV, program, vllm_worker


@contextlib.contextmanager
def _serving(model, port, *arguments, **options):
    with Process(*arguments, "--host", "127.0.0.1", "--port", port, **options) as process:
        api = Api(f"http://127.0.0.1:{port}", model)
        api.process = process

        def answers():
            assert process.popen.poll() is None, process.output
            return api.http.get("/health").is_success

        wait_until(answers, 600)
        yield api


def vllm_serve(model, *flags):
    """The CPU build that `make test` installs."""
    vllm = program("vllm", Path(sys.prefix) / "vllm/bin")
    return _vllm_serve(vllm, VLLM_CPU_ENV, model, "--dtype=float32", "--enforce-eager", *flags)


def official_vllm_serve(model, *flags):
    return _vllm_serve(program("vllm", Path(sys.prefix) / "bin"), {}, model, *flags)


def _vllm_serve(vllm, env, model, *flags):
    # Of vLLM's backends for grammars, guidance is the library that Corral uses.
    flags = [*flags, "--max-model-len=4096", "--structured-outputs-config.backend=guidance"]
    env = env | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    return _serving(model, free_port(), "serve", model, *flags, program=[vllm], env=env)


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
def llama_server(model):
    from benchmarks.llama_cpp import write_gguf

    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, path := f"{folder}/model.gguf")
        flags = ["--model", path, "--parallel", 16, "--ctx-size", 16 * 4096, "--offline"]
        flags += ["--threads", os.cpu_count()]
        with _serving(model, free_port(), *flags, program=[program("llama-server")]) as api:
            api.keeps_connections = False  # It may close one after a stream, unannounced.
            yield api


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
