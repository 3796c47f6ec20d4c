"""Real `corral` processes on loopback."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

CORRAL = [sys.executable, "-P", "-m", "corral"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=60):
    """Return the condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(httpx.TransportError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.03)


def run(*arguments, env=None, program=CORRAL, **options):
    return subprocess.run(
        [*program, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | (env or {}),
        timeout=300,
        **options,
    )


def call(*command, cwd=None):
    """Run any command, which must succeed, and return its output."""
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Process:
    """A process that keeps its output, and ends with its `with` block.

    `program` is the start of a command line, or a function that stands in for `Popen`.
    """

    def __init__(self, *arguments, env=None, program=CORRAL, cwd=None):
        self._log = tempfile.NamedTemporaryFile("a+b")  # noqa: SIM115 (closed on exit)
        start, command = (program, []) if callable(program) else (subprocess.Popen, program)
        self.popen = start(
            [*map(str, command), *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=cwd,
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    def wait_for(self, pattern, seconds=300):
        def found():
            exited = self.popen.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not exited, self.output
            return match

        return wait_until(found, seconds)

    def stop(self, how=signal.SIGTERM):
        self.popen.send_signal(how)
        try:
            return self.popen.wait(60)
        finally:
            self.popen.kill()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.popen.send_signal(signal.SIGCONT)
        self.stop()
        if error[0]:
            print(self.output[-5000:])
        self._log.close()


def cpu_seconds(process):
    return sum(psutil.Process(process.popen.pid).cpu_times()[:2])


def memory_growth(process):
    """Return a function that says by how many bytes the process's peak memory has grown."""
    folder = Path(f"/proc/{process.popen.pid}")

    def read(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", (folder / "status").read_text())[1])

    (folder / "clear_refs").write_text("5")  # Resets the peak.
    before = read("VmRSS")
    return lambda: read("VmHWM") - before
