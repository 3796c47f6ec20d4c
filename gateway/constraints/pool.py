"""Compiles constraints in helper processes, the only way to bound what a grammar may cost.

A grammar that passes here is safe to hand to a worker.
"""

import contextlib
import hashlib
import logging

import msgspec
from cachetools import LRUCache

from corral.errors import CompilerFailed, InvalidRequest
from corral.gateway.constraints.helper import Crashed, Helper, TooCostly, Verdict
from corral.gateway.constraints.parts import Recipe
from corral.gateway.turns import FairSemaphore
from corral.settings import Limits

log = logging.getLogger(__name__)

# One tenant can never hold them all.
_HELPERS, _HELPERS_PER_TENANT = 3, 2
_ATTEMPTS = 2
_CACHE_BYTES = 2**25


class CompilerPool:
    """A few compiler processes, and a cache of their verdicts, refusals included."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._slots = FairSemaphore(_HELPERS, per_tenant=_HELPERS_PER_TENANT)
        self._idle: list[Helper] = []
        self._verdicts = LRUCache[bytes, Verdict](
            _CACHE_BYTES, getsizeof=lambda verdict: 1000 + len(verdict.grammar or "")
        )

    async def compile(self, recipe: Recipe, tenant: str) -> str:
        """Return the recipe as a grammar for llguidance, or raise `InvalidRequest`."""
        for part in recipe.parts.values():
            self._limits.check(
                "max_grammar_bytes", part.param, len(msgspec.json.encode(part)), "bytes"
            )
        line = msgspec.json.encode(recipe)
        key = hashlib.sha256(line).digest()
        if (verdict := self._verdicts.get(key)) is None:
            async with self._slots.turn(tenant):
                verdict = self._verdicts.get(key) or await self._judge(line, recipe)
                with contextlib.suppress(ValueError):  # Larger than the whole cache.
                    self._verdicts[key] = verdict
        if verdict.grammar is None:
            raise InvalidRequest(verdict.error or "", param=verdict.param)
        return verdict.grammar

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().end()

    async def _judge(self, line: bytes, recipe: Recipe) -> Verdict:
        for _ in range(_ATTEMPTS):
            try:
                return await self._ask_helper(line)
            except TooCostly:
                params = [part.param for part in recipe.parts.values()]
                error = (
                    f"{', '.join(params[:3])} is too costly to compile; the limit is 2 GiB and "
                    f"{self._limits.max_grammar_seconds:g} seconds (--max-grammar-seconds)."
                )
                return Verdict(None, error, params[0])
            except (Crashed, OSError) as crash:
                log.error("The compiler of constraints crashed: %s", crash)
        raise CompilerFailed(
            "The gateway's compiler of constraints crashed. Its log has the cause."
        )

    async def _ask_helper(self, line: bytes) -> Verdict:
        self._idle = [helper for helper in self._idle if helper.is_alive]
        seconds = self._limits.max_grammar_seconds
        helper = self._idle.pop() if self._idle else await Helper.start(seconds)
        try:
            verdict = await helper.compile(line)
        except BaseException:
            await helper.end()
            raise
        self._idle.append(helper)
        return verdict
