"""Ends a worker whose event loop has stopped, as when native code hangs while holding the GIL.

Such a worker runs no Python, not even a handler of SIGTERM, so this is a process of its own.
"""

import asyncio
import contextlib
import faulthandler
import os
import select
import signal
import subprocess
import sys

import psutil

# A beat is one byte: for how many ticks to wait for the next. Loading may rightly hold the GIL.
_TICK_SECONDS = 1.0
_WHILE_LOADING, _WHILE_SERVING = 255, 20


class Sentinel:
    """The worker's end: it starts the process, and sends it beats."""

    def __init__(self) -> None:
        # Print every thread's stack, and then end as SIGALRM always does.
        faulthandler.register(signal.SIGALRM, chain=True)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(os.getpid())],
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


def _wait_for_hang(worker: psutil.Process) -> bool:
    """Return True when the worker misses its beats, or False when it has ended."""
    patience, silent = _WHILE_LOADING, 0
    while os.getppid() == worker.pid:
        if select.select([0], [], [], _TICK_SECONDS)[0]:
            if not (beats := os.read(0, 4096)):
                break
            patience, silent = beats[-1], 0
        # A worker that a person or a debugger has suspended does not hang.
        elif worker.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            silent += 1
        if silent >= patience:
            return True
    return False


def main() -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        worker = psutil.Process(int(sys.argv[1]))
        if _wait_for_hang(worker):
            engine = [child for child in worker.children(True) if child.pid != os.getpid()]
            print("Error: The worker hangs, and is ended. Its threads were at:", file=sys.stderr)
            worker.send_signal(signal.SIGALRM)
            for process in [*psutil.wait_procs([worker], timeout=2)[1], *engine]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


if __name__ == "__main__":
    main()
