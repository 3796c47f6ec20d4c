"""Helper processes, for work that could stall or crash a server. They speak in lines of JSON."""

import asyncio
import contextlib
import json
import resource
import signal
import sys
from asyncio.subprocess import PIPE, STDOUT, Process
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_OUT_OF_MEMORY = (b"memory allocation of", b"MemoryError")


class TooCostly(Exception):
    """The question used up the helper's CPU time or memory."""


class Crashed(Exception):
    """The helper ended or hung, for no reason that lies in the question."""


class Helper:
    """A helper process. After `ask` has raised, it is of no more use."""

    def __init__(self, process: Process, patience: float) -> None:
        self._process = process
        self._patience = patience

    @classmethod
    async def start(cls, module: str, *arguments: str, patience: float) -> "Helper":
        """Run a module. One that gives no answer for `patience` seconds is taken to hang."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", module, *arguments),
            stdin=PIPE,
            stdout=PIPE,
            stderr=STDOUT,
            limit=2**30,
            start_new_session=True,
        )
        return cls(process, patience)

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    async def ask(self, question: bytes, decode: Callable[[bytes], T]) -> T:
        """Send a line, and return the first line in reply that `decode` can read."""
        process = self._process
        complaints = b""
        assert process.stdin and process.stdout
        if not process.stdin.is_closing():  # Else it has died, and reading will say how.
            process.stdin.write(question + b"\n")
        try:
            async with asyncio.timeout(self._patience):
                while line := await process.stdout.readline():
                    with contextlib.suppress(msgspec.DecodeError, json.JSONDecodeError):
                        return decode(line)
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


class Helpers:
    """Lends out processes of one module, and starts another whenever none is idle."""

    def __init__(self, module: str, *arguments: str, patience: float) -> None:
        self._command = (module, *arguments)
        self._patience = patience
        self._idle: list[Helper] = []

    @contextlib.asynccontextmanager
    async def borrow(self) -> AsyncIterator[Helper]:
        """Yield a helper. It is ended if the block raises, since it may be in mid-answer."""
        self._idle = [helper for helper in self._idle if helper.is_alive]
        if self._idle:
            helper = self._idle.pop()
        else:
            helper = await Helper.start(*self._command, patience=self._patience)
        try:
            yield helper
        except BaseException:
            await helper.end()
            raise
        self._idle.append(helper)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().end()


def answer_questions(answer: Callable[[bytes], Any], max_memory: int) -> None:
    """Be a helper: for each line with a question, print one with the answer as JSON.

    The process's argument is the CPU time that one question may take. After it, SIGPROF ends it.
    """
    cpu_seconds = max(float(sys.argv[1]), 1e-6)
    with contextlib.suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (max_memory, max_memory))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        reply = answer(line)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)
