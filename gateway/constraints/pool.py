"""Compiles constraints and checks values in helper processes, the only way to bound their cost.

A grammar that passes here is safe to hand to a worker.
"""

import contextlib
import hashlib
import logging
from collections.abc import Callable

import msgspec
from cachetools import LRUCache

from corral.errors import CompilerFailed, InvalidOutput, InvalidRequest
from corral.gateway.constraints.parts import (
    Check,
    Checked,
    Compiled,
    CompilerRefusal,
    Recipe,
    Verdict,
)
from corral.runtime.fair_semaphore import FairSemaphore
from corral.runtime.helpers import Crashed, Helpers, TooCostly
from corral.settings import Limits

log = logging.getLogger(__name__)

# One tenant can never hold them all.
_HELPERS, _HELPERS_PER_TENANT = 3, 2
_ATTEMPTS = 2
_CACHE_BYTES = 2**25
# Only a helper that gets no CPU at all takes this much longer than its limit.
_PATIENCE_SECONDS = 120
_decode_verdict: Callable[[bytes], Verdict] = msgspec.json.Decoder(Verdict).decode


class CompilerPool:
    """A few compiler processes, and a cache of their verdicts on recipes, refusals included."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._slots = FairSemaphore(_HELPERS, per_tenant=_HELPERS_PER_TENANT)
        seconds = limits.max_grammar_seconds
        self._helpers = Helpers(
            "corral.gateway.constraints.compiler",
            str(seconds),
            patience=_PATIENCE_SECONDS + 10 * seconds,
        )
        self._verdicts = LRUCache[bytes, Verdict](
            _CACHE_BYTES, getsizeof=lambda verdict: 1000 + len(msgspec.json.encode(verdict))
        )

    async def compile(self, recipe: Recipe, tenant: str) -> Compiled:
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
        if isinstance(verdict, CompilerRefusal):
            raise InvalidRequest(verdict.error, param=verdict.param)
        assert isinstance(verdict, Compiled)
        return verdict

    async def check(self, check: Check, tenant: str) -> str:
        """Return how a finished text breaks its schema, or "" if it is valid."""
        try:
            async with self._slots.turn(tenant):
                verdict = await self._ask(msgspec.json.encode(check))
        except TooCostly:
            param = check.criterion.param
            raise InvalidOutput(
                f"The model's output is too costly to check against {param}; {self._limit()}.",
                param=param,
            ) from None
        assert isinstance(verdict, Checked)
        return verdict.violation

    async def aclose(self) -> None:
        await self._helpers.aclose()

    async def _judge(self, line: bytes, recipe: Recipe) -> Verdict:
        try:
            return await self._ask(line)
        except TooCostly:
            params = [part.param for part in recipe.parts.values()]
            error = f"{', '.join(params[:3])} is too costly to compile; {self._limit()}."
            return CompilerRefusal(error, params[0])

    def _limit(self) -> str:
        seconds = self._limits.max_grammar_seconds
        return f"the limit is 2 GiB and {seconds:g} seconds (--max-grammar-seconds)"

    async def _ask(self, line: bytes) -> Verdict:
        for _ in range(_ATTEMPTS):
            try:
                async with self._helpers.borrow() as helper:
                    return await helper.ask(line, _decode_verdict)
            except (Crashed, OSError) as crash:
                log.error("The compiler of constraints crashed: %s", crash)
        raise CompilerFailed(
            "The gateway's compiler of constraints crashed. Its log has the cause."
        )
