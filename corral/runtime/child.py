"""Starts `corral` processes that cannot outlive their parent."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Mapping

from corral.runtime.waiting import wait_at_most

_FOLLOW_VARIABLE = "CORRAL_FOLLOW_PARENT"


class Child:
    """A `corral` subprocess in a process group of its own."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process

    @classmethod
    async def start(
        cls, arguments: list[str], env: Mapping[str, str] = {}, stderr: int | None = None
    ) -> "Child":
        # Leave out the variables that set the parent's own flags, such as its port.
        inherited = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith("CORRAL_") or k.endswith("_TOKEN")
        }
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "corral", *arguments),
            stdin=asyncio.subprocess.PIPE,
            stderr=stderr,
            env={**inherited, **env, _FOLLOW_VARIABLE: "1"},
            # The terminal's signals then miss it, and its own children share its process group.
            start_new_session=True,
        )
        return cls(process)

    @property
    def exit_description(self) -> str:
        """How the process ended, as a phrase such as "exited with code 1"."""
        code = self.process.returncode or 0
        if code >= 0:
            return f"exited with code {code}"
        hint = ", which usually means too little memory" * (code == -signal.SIGKILL)
        return f"was killed by {signal.Signals(-code).name}{hint}"

    async def stop(self, grace: float) -> None:
        """Send SIGTERM, wait up to `grace` seconds, and then kill the whole process group."""
        with contextlib.suppress(ProcessLookupError):
            self.process.terminate()
            await wait_at_most(grace, self.process.wait())
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        await self.process.wait()


def exit_with_parent() -> None:
    """If this process is a `Child`, make it end when its parent does.

    It watches the parent's pipe, which closes even if the parent was killed.
    """

    def wait() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.killpg(0, signal.SIGKILL)

    if os.environ.pop(_FOLLOW_VARIABLE, None):
        threading.Thread(target=wait, daemon=True).start()
