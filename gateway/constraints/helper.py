"""The gateway's end of one compiler process."""

import asyncio
import contextlib
import json
import signal
import sys
from asyncio.subprocess import PIPE, STDOUT, Process
from dataclasses import dataclass

# Only a helper that gets no CPU at all takes this much longer than its limit.
_PATIENCE_SECONDS = 120
_OUT_OF_MEMORY = (b"memory allocation of", b"MemoryError")


class TooCostly(Exception):
    """The recipe used up the helper's CPU time or memory."""


class Crashed(Exception):
    """The helper ended or hung, for no reason that lies in the recipe."""


@dataclass(frozen=True)
class Verdict:
    """A recipe's grammar, or else why it has none, and in which field."""

    grammar: str | None
    error: str | None
    param: str | None


class Helper:
    """A compiler process. After `compile` has raised, it is of no more use."""

    def __init__(self, process: Process, cpu_seconds: float) -> None:
        self._process = process
        self._cpu_seconds = cpu_seconds

    @classmethod
    async def start(cls, cpu_seconds: float) -> "Helper":
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "corral.gateway.constraints.compiler", str(cpu_seconds)),
            stdin=PIPE,
            stdout=PIPE,
            stderr=STDOUT,
            limit=2**30,
            start_new_session=True,
        )
        return cls(process, cpu_seconds)

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    async def compile(self, recipe: bytes) -> Verdict:
        process, complaints = self._process, b""
        assert process.stdin and process.stdout
        if not process.stdin.is_closing():  # Else it has died, and reading will say how.
            process.stdin.write(recipe + b"\n")
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS + 10 * self._cpu_seconds):
                while line := await process.stdout.readline():
                    if line.startswith((b'["', b"[null")) and line.endswith(b"]\n"):
                        return Verdict(*json.loads(line))
                    complaints += line[:1000]
                code = await process.wait()
        except TimeoutError:
            raise Crashed("it hangs") from None
        if code == -signal.SIGPROF or any(sign in complaints for sign in _OUT_OF_MEMORY):
            raise TooCostly
        raise Crashed(f"exit code {code} {complaints[-2000:].decode(errors='replace')}".strip())

    async def end(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()
