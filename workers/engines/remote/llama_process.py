"""Runs a `llama-server` on loopback that cannot outlive this process."""

import asyncio
import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import threading
from collections import deque

import psutil

from corral.errors import SetupError

_POLL_SECONDS = 0.05
_KEPT_LINES = 40
# It kills its process group when its input closes, which happens however this process ends.
_GUARD = ("/bin/sh", "-c", "read line; kill -s KILL 0")


def find_program() -> str:
    """Return the path of `llama-server`, or raise how to get it."""
    program = shutil.which("llama-server")
    if not program:
        raise SetupError(
            "A GGUF file needs llama.cpp's llama-server, which is not on the PATH. Install it with "
            "`brew install llama.cpp` or `conda install -c conda-forge llama.cpp`, or download it "
            "from https://github.com/ggml-org/llama.cpp/releases."
        )
    return program


class LlamaProcess:
    """One run of the server, from its start to `close`."""

    def __init__(self, arguments: list[str]) -> None:
        self.key = secrets.token_urlsafe(32)
        self._lines = deque[str](maxlen=_KEPT_LINES)
        # Each of its flags has a variable, which could change its answers or open it to others.
        env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        program = find_program()
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        try:
            self._server = subprocess.Popen(
                [program, *arguments, "--host", "127.0.0.1", "--port", "0"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=env | {"LLAMA_API_KEY": self.key},
                process_group=self._guard.pid,
                text=True,
                errors="replace",
            )
        except OSError as error:
            self._guard.communicate()
            raise SetupError(f"Cannot run {program}: {error.strerror}.") from error
        self._reading = threading.Thread(target=self._keep_output, daemon=True)
        self._reading.start()

    async def url(self) -> str:
        """Wait until it listens, on a port that the system chooses and so no other can take."""
        while True:
            with contextlib.suppress(psutil.Error):
                server = psutil.Process(self._server.pid)
                # The program on the PATH may be a script that starts the real one.
                for process in (server, *server.children(recursive=True)):
                    for connection in process.net_connections("tcp4"):
                        if connection.status == psutil.CONN_LISTEN:
                            return f"http://127.0.0.1:{connection.laddr[1]}"
            await asyncio.sleep(_POLL_SECONDS)

    async def wait(self) -> str:
        """Wait until it ends, and return how it did, with the errors that it printed last."""
        while self._server.poll() is None:
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.to_thread(self._reading.join, 1)
        code = self._server.returncode
        if code == -signal.SIGKILL:
            return "was killed, which usually means too little memory."
        lines = list(self._lines)
        errors = [line for line in lines if "error" in line.lower() or "failed" in line.lower()]
        return f"exited with code {code}. It said: {' | '.join(errors[:3] or lines[-3:])}"

    def close(self) -> None:
        """End it at once, as it has nothing to save."""
        if self._guard.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
            self._server.wait()

    def _keep_output(self) -> None:
        assert self._server.stdout
        with self._server.stdout as output:
            for line in output:
                self._lines.append(line.strip())
