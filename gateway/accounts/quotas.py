"""Admits a key's requests so that, however many come at once, it overspends by one answer at most.

A request reserves the most that it can use. Its tokens are charged as they are made, and what is
left of the reservation is freed when it ends. A job's request reserves its place in the quota of
requests too, because it is charged only with its result.
"""

import asyncio
import random
import time
from dataclasses import dataclass

from corral.errors import QuotaSpent
from corral.gateway.accounts.counts import UNITS, Unit
from corral.gateway.accounts.keys import Key
from corral.gateway.accounts.ledger import Balance, Ledger, amounts_of
from corral.gateway.output.stream import Usage
from corral.runtime.waiting import wait_at_most

_CHARGE_SECONDS = 1.0
_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Demand:
    """The most tokens that a request can use, in all and for one of its answers with its prompt."""

    total: int
    one_answer: int

    @property
    def excess(self) -> int:
        """The tokens that must fit in the quota."""
        return self.total - self.one_answer


@dataclass(eq=False)
class Reservation:
    """The tokens set aside for one running request."""

    demand: Demand
    usage: Usage
    is_for_job: bool = False
    """Then nothing is charged through it, and it never waits, which would hold up live requests."""
    charged: int = 0
    final: int | None = None
    """The tokens that it pays for, once it has ended."""

    def held(self, unit: Unit) -> int:
        if unit == "requests":
            return int(self.is_for_job)
        return max(self.demand.total - self.charged, 0)

    @property
    def due(self) -> int:
        """The tokens to charge now. Until the first is made, the request may yet be refused."""
        if self.is_for_job:
            return 0
        so_far = self.usage.total_tokens if self.usage.completion_tokens else 0
        return max((so_far if self.final is None else self.final) - self.charged, 0)


@dataclass(frozen=True)
class Verdict:
    """Where a key's quotas stand, and the error for its request if that is refused."""

    standings: list[Balance]
    refusal: QuotaSpent | None = None


class Account:
    """One key's quotas, and the reservations of its requests at this gateway."""

    def __init__(self, key: Key, ledger: Ledger, wait_seconds: float) -> None:
        self.key = key
        self._ledger = ledger
        self._wait_seconds = wait_seconds
        self._reservations: set[Reservation] = set()
        self._line, self._updating = asyncio.Lock(), asyncio.Lock()
        self._freed = asyncio.Event()
        self._updates: set[asyncio.Task[dict[Unit, int]]] = set()
        self._next_charge: asyncio.TimerHandle | None = None

    async def check(self) -> Verdict:
        """Refuse a key whose quota is spent, and count nothing."""
        standings = await self._ledger.standings(self.key)
        return Verdict(standings, _spent(standings))

    async def admit(self, reservation: Reservation, *, is_new_request: bool) -> Verdict:
        """Make the reservation and count the request, or refuse it at no cost.

        If only the key's running requests are in the way, wait for them, in order of arrival.
        """
        deadline = time.monotonic() + (0 if reservation.is_for_job else self._wait_seconds)
        async with self._line:
            while True:
                self._freed.clear()
                verdict, may_wait = await self._try_to_admit(reservation, is_new_request)
                if not may_wait or time.monotonic() >= deadline:
                    return verdict
                # At random, or two gateways could keep getting in each other's way.
                pause = _POLL_SECONDS * random.uniform(0.5, 1.5)
                await wait_at_most(pause, self._freed.wait())

    def release(self, reservation: Reservation, tokens: int) -> None:
        """End a reservation, and charge in the background for what is unpaid of `tokens`."""
        reservation.final = tokens
        if reservation in self._reservations:
            self._update_soon()

    async def aclose(self) -> None:
        await asyncio.gather(*self._updates)

    async def _try_to_admit(self, wanted: Reservation, is_new: bool) -> tuple[Verdict, bool]:
        """Return the verdict, and whether a refusal is for reservations alone."""
        # Shared before it is checked, so of two gateways at least one sees the other's.
        self._reservations.add(wanted)
        everyone = await asyncio.shield(self._update_soon())
        reserved = {unit: max(everyone[unit] - wanted.held(unit), 0) for unit in UNITS}
        unspent = await self._ledger.standings(self.key)
        unspent = [each for each in unspent if is_new or each.unit == "tokens"]
        free = [each.less(reserved[each.unit], each.unit) for each in unspent]
        final = (
            _spent(unspent)
            or _spent([each for each in free if each.unit == "requests"])
            or _too_big(unspent, wanted.demand)
        )
        refusal = (
            final
            or _past_half(unspent, reserved["tokens"], wanted)
            or self._all_reserved(free, wanted.demand)
        )
        counts_now = is_new and not (refusal or wanted.is_for_job)
        if counts_now and not await self._ledger.spend_request(self.key):
            # Another gateway has taken the last one meanwhile, or has tried to.
            free = await self._ledger.standings(self.key)
            final = _spent(free)
            refusal = final or QuotaSpent("This key's quota of requests is spent.")
        if not refusal:
            return Verdict([each.less(1, "requests") for each in free]), False
        self._reservations.discard(wanted)
        self._update_soon()
        return Verdict(free, refusal), not final

    def _all_reserved(self, free: list[Balance], demand: Demand) -> QuotaSpent | None:
        for standing in free:
            if standing.unit == "tokens" and standing.remaining <= demand.excess:
                return QuotaSpent(
                    f"This key's running requests reserve the rest of its quota of tokens, "
                    f"{standing.quota}, and did not end in {self._wait_seconds:g} seconds "
                    "(--quota-wait). With a lower max_tokens, a request reserves less."
                )
        return None

    def _update_soon(self) -> asyncio.Task[dict[Unit, int]]:
        task = asyncio.create_task(self._update())
        self._updates.add(task)
        task.add_done_callback(self._updates.discard)
        return task

    async def _update(self) -> dict[Unit, int]:
        """Charge what is due, free what has ended, and return what all gateways still reserve."""
        async with self._updating:
            due = {each: each.due for each in self._reservations}
            ended = {each for each in due if each.final is not None}
            if tokens := sum(due.values()):
                await self._ledger.spend(amounts_of(self.key, tokens=tokens))
            for reservation, amount in due.items():
                reservation.charged += amount
            self._reservations -= ended
            reserved = dict.fromkeys(UNITS, 0)
            for unit in UNITS:
                if getattr(self.key, unit):
                    here = sum(each.held(unit) for each in self._reservations)
                    reserved[unit] = here + await self._ledger.share_reserved(self.key, unit, here)
        if ended:
            self._freed.set()
        if self._next_charge:
            self._next_charge.cancel()
        if self._reservations:
            loop = asyncio.get_running_loop()
            self._next_charge = loop.call_later(_CHARGE_SECONDS, self._update_soon)
        return reserved


def _spent(standings: list[Balance]) -> QuotaSpent | None:
    spent = [standing for standing in standings if not standing.remaining]
    if not spent:
        return None
    last = max(spent, key=lambda standing: standing.renews_at)
    return _until_renewal(last, f"This key's quota of {last.unit}, {last.quota}, is spent.")


def _too_big(standings: list[Balance], demand: Demand) -> QuotaSpent | None:
    for standing in standings:
        if standing.unit == "tokens" and standing.remaining <= demand.excess:
            refusal = _until_renewal(
                standing,
                f"This request may use {demand.total} tokens, and {standing.remaining} are left "
                f"of this key's quota, {standing.quota}. Send fewer inputs, or lower n or "
                "max_tokens.",
            )
            refusal.is_retryable = standing.quota.amount > demand.excess
            return refusal
    return None


def _past_half(standings: list[Balance], reserved: int, wanted: Reservation) -> QuotaSpent | None:
    """Keep half of the unspent tokens from jobs, for live requests. One may always run alone."""
    unspent = [standing.remaining for standing in standings if standing.unit == "tokens"]
    if wanted.is_for_job and reserved and 2 * (reserved + wanted.held("tokens")) > min(unspent):
        return QuotaSpent("Running requests reserve half of the tokens that this key has left.")
    return None


def _until_renewal(standing: Balance, reason: str) -> QuotaSpent:
    refusal = QuotaSpent(f"{reason} It renews in {standing.renews_in} s.")
    refusal.retry_after = standing.renews_in
    return refusal
