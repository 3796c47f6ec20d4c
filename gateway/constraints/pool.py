"""Compiles constraints in helper processes, the only way to bound what a grammar may cost.

A grammar that passes here is safe to hand to a worker.
"""

import asyncio
import contextlib
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Awaitable

import msgspec
from cachetools import LRUCache

from corral.errors import InvalidRequest
from corral.gateway.constraints.parts import Recipe
from corral.settings import Limits

_HELPERS = 2
_CACHE_BYTES = 2**25


class CompilerPool:
    """A few compiler processes, and a cache of the grammars that they have made."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._slots = asyncio.Semaphore(_HELPERS)
        self._idle: list[Process] = []
        self._grammars = LRUCache[bytes, str](
            _CACHE_BYTES, getsizeof=lambda grammar: 2 * len(grammar)
        )

    async def compile(self, recipe: Recipe) -> str:
        """Return the recipe as a grammar for llguidance, or raise `InvalidRequest`."""
        for part in recipe.parts.values():
            self._limits.check(
                "max_grammar_bytes", part.param, len(msgspec.json.encode(part)), "bytes"
            )
        key = msgspec.json.encode(recipe)
        if key in self._grammars:
            return self._grammars[key]
        async with self._slots:
            grammar = self._grammars.get(key) or await self._ask_helper(key, recipe)
        with contextlib.suppress(ValueError):  # Larger than the whole cache.
            self._grammars[key] = grammar
        return grammar

    async def aclose(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _ask_helper(self, line: bytes, recipe: Recipe) -> str:
        self._idle = [helper for helper in self._idle if helper.returncode is None]
        helper = self._idle.pop() if self._idle else await _start_helper()
        assert helper.stdin and helper.stdout
        verdict, seconds = b"", self._limits.max_grammar_seconds
        try:
            with contextlib.suppress(TimeoutError):
                helper.stdin.write(line + b"\n")
                verdict = await asyncio.wait_for(helper.stdout.readline(), seconds)
        finally:
            if verdict:
                self._idle.append(helper)
            else:
                await _end(helper)
        if not verdict:
            params = [part.param for part in recipe.parts.values()]
            raise InvalidRequest(
                f"{', '.join(params[:3])} is too costly to compile; the limit is 2 GiB and "
                f"{seconds:g} seconds (--max-grammar-seconds).",
                param=params[0],
            )
        grammar, error, param = json.loads(verdict)
        if error:
            raise InvalidRequest(error, param=param)
        return str(grammar)


def _start_helper() -> Awaitable[Process]:
    return asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "corral.gateway.constraints.compiler"),
        stdin=PIPE,
        stdout=PIPE,
        stderr=DEVNULL,
        limit=2**30,
        start_new_session=True,
    )


async def _end(helper: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        helper.kill()
    await helper.wait()
