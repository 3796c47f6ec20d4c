"""Ends a worker whose event loop has stopped, and the engine of a worker that was killed.

A worker that hangs in native code with the GIL runs no Python, not even a handler of SIGTERM, so
this is a process of its own. vLLM's engine core would outlive its worker, and keep its GPU.
"""

import asyncio
import contextlib
import faulthandler
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterable

import psutil

# A beat is one byte: for how many ticks to wait for the next. Loading may rightly hold the GIL.
_TICK_SECONDS = 1.0
_WHILE_LOADING, _WHILE_SERVING = 255, 20
_GRACE_SECONDS = 2


class Sentinel:
    """The worker's end: it starts the process, and sends it beats."""

    def __init__(self) -> None:
        # Print every thread's stack, and then end as SIGALRM always does.
        faulthandler.register(signal.SIGALRM, chain=True)
        # A script that ends with `exec corral worker` leaves it children that are not the engine's.
        inherited = (str(child.pid) for child in psutil.Process().children())
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(os.getpid()), *inherited],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._patience = _WHILE_LOADING

    def loaded(self) -> None:
        self._patience = _WHILE_SERVING
        self._beat()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    async def run(self) -> None:
        """Tell the sentinel that the event loop runs, until cancelled."""
        while True:
            self._beat()
            await asyncio.sleep(_TICK_SECONDS)

    def _beat(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(bytes([self._patience]))


class _Watch:
    """The sentinel's end: it reads the beats, and knows the processes of the worker's engine."""

    def __init__(self, worker: psutil.Process, inherited: Iterable[int]) -> None:
        self._worker = worker
        self._spared = {os.getpid(), *inherited}
        self._engine: set[psutil.Process] = set()

    def wait_for_hang(self) -> bool:
        """Return True when the worker misses its beats, or False when it has ended."""
        patience, silent = _WHILE_LOADING, 0
        while os.getppid() == self._worker.pid:
            was_loading = patience == _WHILE_LOADING
            if select.select([0], [], [], _TICK_SECONDS)[0]:
                if not (beats := os.read(0, 4096)):
                    break
                patience, silent = beats[-1], 0
            # A worker that a person or a debugger has suspended does not hang.
            elif self._worker.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                silent += 1
            # An engine starts its processes as it loads. As orphans, they could not be found.
            if was_loading or silent >= patience:
                self._note_engine()
            if silent >= patience:
                return True
        return False

    def end_engine(self) -> None:
        for process in self._engine:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        _kill_unless_ended(self._engine)

    def _note_engine(self) -> None:
        for child in self._worker.children():
            if child.pid not in self._spared:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._engine.update([child, *child.children(recursive=True)])


def _kill_unless_ended(processes: Iterable[psutil.Process]) -> None:
    for process in psutil.wait_procs(processes, timeout=_GRACE_SECONDS)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def main() -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        worker = psutil.Process(int(sys.argv[1]))
        watch = _Watch(worker, inherited=map(int, sys.argv[2:]))
        try:
            if watch.wait_for_hang():
                print(
                    "Error: The worker hangs, and is ended. Its threads were at:", file=sys.stderr
                )
                worker.send_signal(signal.SIGALRM)
                _kill_unless_ended([worker])
        finally:
            watch.end_engine()


if __name__ == "__main__":
    main()
