"""Finds this machine's GPUs without initializing CUDA in this process."""

import ctypes
import json
import logging
import os
import subprocess
import sys
from collections.abc import Mapping

from corral.deploy.local import cuda_probe
from corral.deploy.local.placement import Gpu

log = logging.getLogger(__name__)


def visible_gpus() -> list[Gpu]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES allows, in the order of `cuda:N`.

    A child process asks CUDA itself, because NVML ignores that variable and has its own order.
    The ids are UUIDs, because vLLM gives an index to both CUDA and NVML.
    """
    try:
        ctypes.CDLL(cuda_probe.DRIVER)
    except OSError:
        return []
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if not allowed.startswith("MIG-"):
        return _probe({})
    # CUDA may show a process only one of the MIG instances that it is given.
    return [
        Gpu(instance, gpu.memory_bytes)
        for instance in dict.fromkeys(allowed.split(","))
        for gpu in _probe({"CUDA_VISIBLE_DEVICES": instance})
    ]


def _probe(env: Mapping[str, str]) -> list[Gpu]:
    result = subprocess.run(
        [sys.executable, "-P", cuda_probe.__file__],
        env={**os.environ, **env},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2] or f"exit code {result.returncode}"
        log.warning("Cannot list the GPUs, so workers are not spread over them: %s", reason)
        return []
    return [Gpu(*device) for device in json.loads(result.stdout)]
