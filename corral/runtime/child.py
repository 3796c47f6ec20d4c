"""A `corral` process that cannot outlive the one that started it."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Mapping

_FOLLOW_VARIABLE = "CORRAL_FOLLOW_PARENT"


class Child:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process

    @classmethod
    async def start(
        cls, arguments: list[str], env: Mapping[str, str] = {}, stderr: int | None = None
    ) -> "Child":
        # The parent's flags in the environment are not the child's: its port, for one.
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
            # Out of the terminal's reach, and in a group with whatever it starts in turn.
            start_new_session=True,
        )
        return cls(process)

    @property
    def fate(self) -> str:
        code = self.process.returncode or 0
        if code >= 0:
            return f"exited with code {code}"
        hint = ", which usually means too little memory" * (code == -signal.SIGKILL)
        return f"was killed by {signal.Signals(-code).name}{hint}"

    async def stop(self, grace: float) -> None:
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            self.process.terminate()
            await asyncio.wait_for(self.process.wait(), grace)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        await self.process.wait()


def follow_parent() -> None:
    """In a child: end when the parent does, even if it was killed. Its pipe closes either way."""

    def wait() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.killpg(0, signal.SIGKILL)

    if os.environ.pop(_FOLLOW_VARIABLE, None):
        threading.Thread(target=wait, daemon=True).start()
