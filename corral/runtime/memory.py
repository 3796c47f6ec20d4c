"""Measures the main memory that more processes could take."""

import contextlib
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """Return the machine's available memory, or its container's if that is less."""
    available: int = psutil.virtual_memory().available
    # A container sees the host's memory, but is killed at its own limit.
    with contextlib.suppress(OSError, ValueError, KeyError):
        limit = int((_CGROUP / "memory.max").read_text())
        stats = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        # The rest of its use is cached files, which make way.
        available = min(available, limit - int(stats["anon"]) - int(stats["shmem"]))
    return max(available, 0)


def total_bytes() -> int:
    """Return all of the machine's memory, or its container's if that is less."""
    total: int = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int((_CGROUP / "memory.max").read_text()))
    return total
