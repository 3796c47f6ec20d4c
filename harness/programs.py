"""Finds the programs that `make test` and `make bench` install."""

import os
import shutil
import sys
import unittest
from pathlib import Path

from harness.processes import Process

ROOT = Path(__file__).parent.parent
VLLM_CPU_ENV = {
    # As on one GPU, the engine core runs the model itself, and not in a third process.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(os.cpu_count())),
}


def program(name, folder=None):
    """A system program. Only outside CI may a test do without it."""
    found = shutil.which(name, path=folder)
    if not found:
        missing = FileNotFoundError if os.environ.get("CI") else unittest.SkipTest
        raise missing(f"{name} is not installed")
    return found


def node_program(name):
    return program(name, Path(sys.prefix) / "node/node_modules/.bin")


def vllm_worker(model, *flags):
    """A worker on the CPU build of vLLM that `make test` installs."""
    corral = program("corral", Path(sys.prefix) / "vllm/bin")
    arguments = [
        "worker",
        model,
        "--engine=vllm",
        "--engine-arg=enforce_eager=true",
        *flags,
    ]
    return Process(*arguments, program=[corral], env=VLLM_CPU_ENV)
