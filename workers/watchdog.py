"""Notices an engine that hangs while its worker still answers pings."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import psutil

from corral.errors import SetupError

_TICK_SECONDS = 1.0
_IDLE_TICKS = 7
_SILENT_TICKS = 600
_BUSY_SHARE = 0.02


def engine_cpu_seconds() -> float:
    """Return the CPU time of this process and its children, less the calling thread's.

    The caller is the event loop, whose work is not the engine's.
    """
    total = time.process_time() - time.thread_time()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(child.cpu_times()[:2])
    return total


async def watch(
    outputs_so_far: Callable[[], int],
    has_work: Callable[[], bool],
    cpu_seconds: Callable[[], float] = engine_cpu_seconds,
    tick: float = _TICK_SECONDS,
) -> None:
    """Raise if the engine has work, but neither gives outputs nor uses the CPU.

    A long prefill uses the CPU, so it gets far more time. This counts ticks, not seconds, so that a
    process that was suspended does not blame its engine.
    """
    outputs, cpu, silent, idle = outputs_so_far(), 0.0, 0, 0
    while idle < _IDLE_TICKS and silent < _SILENT_TICKS:
        await asyncio.sleep(tick)
        outputs, before = outputs_so_far(), outputs
        if outputs != before or not has_work():
            silent = idle = 0
            continue
        cpu, cpu_before = cpu_seconds(), cpu
        idle = 0 if silent and cpu - cpu_before > tick * _BUSY_SHARE else idle + 1
        silent += 1
    raise SetupError(
        f"The engine hangs: it has work, and gave no token for {silent * tick:g} seconds."
    )
