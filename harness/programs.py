"""Corral installed as a user would install it, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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


def call(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_of_project(folder):
    """A git repository of the working tree, so that uncommitted work is tested too."""
    listed = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call("git", "-c", "user.name=Corral", "-c", "user.email=", "commit", "-m", "Copy", cwd=folder)
    return folder


def install(environment, requirement):
    """Return the `corral` program of a new environment."""
    uv = [sys.executable, "-m", "uv"]
    wheels = [f"--find-links={folder}" for folder in os.environ.get("PIP_FIND_LINKS", "").split()]
    call(*uv, "venv", "--python", sys.executable, environment)
    call(
        *uv,
        "pip",
        "install",
        "--python",
        environment,
        *wheels,
        "--constraint",
        ROOT / "constraints.txt",
        requirement,
    )
    return [environment / "bin/corral"]


def program(name, folder=None):
    """A system program. Only outside CI may a test do without it."""
    found = shutil.which(name, path=folder)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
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
