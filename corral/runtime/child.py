"""Starts `corral` processes that cannot outlive their parent.

A child's standard input is a socket to its parent. It closes when the parent ends, however it does,
and the two tell each other a few things through it.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Literal, NoReturn

from corral.runtime.waiting import wait_at_most

_FOLLOW_VARIABLE = "CORRAL_FOLLOW_PARENT"
_MAX_TOLD_CHARS = 2000
_CORRAL = (sys.executable, "-P", "-m", "corral")

Topic = Literal["url", "error", "standby"]

_has_parent = threading.Event()

next_command = Future[tuple[list[str], dict[str, str]]]()
"""In a child, the arguments and further variables from its parent's `send_command`."""


class Child:
    """A `corral` subprocess in a process group of its own."""

    def __init__(self, process: asyncio.subprocess.Process, channel: socket.socket) -> None:
        self.process = process
        self._channel = channel
        self._received = b""

    @classmethod
    async def start(
        cls,
        arguments: list[str],
        env: Mapping[str, str] = {},
        *,
        stdout: int | None = None,
        stderr: int | None = None,
    ) -> "Child":
        # Leave out the variables that set the parent's own flags, such as its port.
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("CORRAL_") or name.endswith("_TOKEN")
        }
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *_CORRAL,
                *arguments,
                stdin=theirs.fileno(),
                stdout=stdout,
                stderr=stderr,
                env={**inherited, **env, _FOLLOW_VARIABLE: "1"},
                # The terminal's signals then miss it, and its own children share its process group.
                start_new_session=True,
            )
        return cls(process, ours)

    @property
    def exit_description(self) -> str:
        """How the process ended, as a phrase such as "exited with code 1"."""
        code = self.process.returncode or 0
        if code >= 0:
            return f"exited with code {code}"
        hint = ", which usually means too little memory" if code == -signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-code).name}{hint}"

    def told(self, topic: Topic) -> str | None:
        """Return what the child has said on a topic with `tell_parent`, if anything."""
        self._receive()
        messages = dict(map(json.loads, self._received.split(b"\n")[:-1]))
        return messages.get(topic)

    async def send_command(self, arguments: list[str], env: Mapping[str, str]) -> None:
        """Give the child the `next_command` that it waits for."""
        line = json.dumps([arguments, dict(env)]) + "\n"
        with contextlib.suppress(ConnectionError):  # It has ended, which its exit code shows.
            await asyncio.get_running_loop().sock_sendall(self._channel, line.encode())

    def terminate(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.terminate()

    async def stop(self, grace: float) -> None:
        """Send SIGTERM, wait up to `grace` seconds, and then kill the whole process group."""
        self.terminate()
        try:
            await wait_at_most(grace, self.process.wait())
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        await self.process.wait()
        self._receive()
        self._channel.close()

    def _receive(self) -> None:
        with contextlib.suppress(OSError):  # Nothing more has come, or it is closed.
            while received := self._channel.recv(2**16):
                self._received += received


def exit_with_parent() -> None:
    """If this process is a `Child`, make it end when its parent does."""

    def wait() -> None:
        # Not `sys.stdin` itself, whose lock a fork would inherit as taken.
        with (
            open(sys.stdin.fileno(), "rb", closefd=False) as channel,
            contextlib.suppress(ConnectionResetError),  # The parent left something unread.
        ):
            for line in channel:
                if line.endswith(b"\n"):  # Or the parent ended as it wrote.
                    next_command.set_result(tuple(json.loads(line)))
        os.killpg(0, signal.SIGKILL)

    if os.environ.pop(_FOLLOW_VARIABLE, None):
        _has_parent.set()
        threading.Thread(target=wait, daemon=True).start()


def start_afresh(arguments: list[str]) -> NoReturn:
    """Replace this child with a new interpreter, which is the same `Child` to its parent."""
    os.execve(sys.executable, [*_CORRAL, *arguments], {**os.environ, _FOLLOW_VARIABLE: "1"})


def tell_parent(topic: Topic, text: str) -> None:
    """If this process is a `Child`, give its parent a short text."""
    if _has_parent.is_set():
        with contextlib.suppress(OSError):
            line = json.dumps([topic, text[:_MAX_TOLD_CHARS]]) + "\n"
            os.write(sys.stdin.fileno(), line.encode())
