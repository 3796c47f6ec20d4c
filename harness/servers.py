"""Real vLLM and llama.cpp servers on loopback, each started as its own manual says."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

from harness.api import Api
from harness.processes import Process, free_port, wait_until
from harness.programs import VLLM_CPU_ENV, program


@contextlib.contextmanager
def serving(model, port, *arguments, **options):
    """Run a server that takes --host and --port, from when it is healthy."""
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
    flags = ["--max-model-len=4096", "--structured-outputs-config.backend=guidance", *flags]
    env = env | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    return serving(model, free_port(), "serve", model, *flags, program=[vllm], env=env)


@contextlib.contextmanager
def llama_server(model, *flags, matrices="Q8_0", slots=16, context=4096):
    from harness.gguf_files import write_gguf

    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, path := f"{folder}/model.gguf", matrices)
        flags = ["--model", path, "--ctx-size", (slots or 1) * context, *flags]
        flags += ["--parallel", slots] if slots else []
        flags += ["--offline", "--threads", os.environ.get("OMP_NUM_THREADS", os.cpu_count())]
        with serving(model, free_port(), *flags, program=[program("llama-server")]) as api:
            api.keeps_connections = False  # It may close one after a stream, unannounced.
            yield api
