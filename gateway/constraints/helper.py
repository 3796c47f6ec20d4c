"""The gateway's end of one compiler process."""

import asyncio
import contextlib
import signal
import sys
from asyncio.subprocess import PIPE, STDOUT, Process
from collections.abc import Callable

import msgspec

from corral.gateway.constraints.messages import Verdict

# Only a helper that gets no CPU at all takes this much longer than its limit.
_PATIENCE_SECONDS = 120
_OUT_OF_MEMORY = (b"memory allocation of", b"MemoryError")
_decode_verdict: Callable[[bytes], Verdict] = msgspec.json.Decoder(Verdict).decode


class TooCostly(Exception):
    """The question used up the helper's CPU time or memory."""


class Crashed(Exception):
    """The helper ended or hung, for no reason that lies in the question."""


class Helper:
    """A compiler process. After `ask` has raised, it is of no more use."""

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

    async def ask(self, question: bytes) -> Verdict:
        process, complaints = self._process, b""
        assert process.stdin and process.stdout
        if not process.stdin.is_closing():  # Else it has died, and reading will say how.
            process.stdin.write(question + b"\n")
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS + 10 * self._cpu_seconds):
                while line := await process.stdout.readline():
                    with contextlib.suppress(msgspec.DecodeError):
                        return _decode_verdict(line)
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
