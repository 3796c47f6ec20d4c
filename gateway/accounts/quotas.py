"""Admits requests so that, however many come at once, a quota is overspent by one answer at most.

A request reserves the most that it can use. Its tokens and their cost are charged as they are
made, and what is left of the reservation is freed when it ends. A job's request reserves its place
in the quota of requests too, because it is charged only with its result.
"""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from corral.errors import QuotaSpent
from corral.gateway.accounts.callers import Allowance
from corral.gateway.accounts.ledger import Balance, Ledger, amounts_of
from corral.quotas import Unit, in_users_unit
from corral.runtime.waiting import wait_at_most

_CHARGE_SECONDS = 1.0
_POLL_SECONDS = 0.25

Amounts = Mapping[Unit, int]


@dataclass(frozen=True)
class Demand:
    """The most that a request can use, in all and for one of its answers with its prompt."""

    total: int
    one_answer: int

    @property
    def excess(self) -> int:
        """What must fit in the quota."""
        return self.total - self.one_answer


@dataclass(eq=False)
class Reservation:
    """What one running request has set aside in one account."""

    demands: Mapping[Unit, Demand]
    """Of tokens, and of the budget if its model has a price."""
    used: Callable[[], Amounts]
    """Returns what it is to be charged so far."""
    is_for_job: bool = False
    """Then nothing is charged through it, and it never waits, which would hold up live requests."""
    charged: Counter[Unit] = field(default_factory=Counter)
    final: Amounts | None = None
    """What it pays for, once it has ended."""

    def held(self, unit: Unit) -> int:
        if unit not in self.demands:
            return int(unit == "requests" and self.is_for_job)
        return max(self.demands[unit].total - self.charged[unit], 0)

    def due(self) -> Counter[Unit]:
        """Return what to charge now."""
        if self.is_for_job:
            return Counter()
        return Counter(self.used() if self.final is None else self.final) - self.charged


@dataclass(frozen=True)
class Verdict:
    """Where an account's quotas stand, and the error for a request if that is refused."""

    balances: list[Balance]
    refusal: QuotaSpent | None = None


class Account:
    """One allowance's quotas, and the reservations of its requests at this gateway."""

    def __init__(self, allowance: Allowance, ledger: Ledger, wait_seconds: float) -> None:
        self.allowance = allowance
        self._ledger = ledger
        self._wait_seconds = wait_seconds
        self._reservations: set[Reservation] = set()
        self._line, self._updating = asyncio.Lock(), asyncio.Lock()
        self._freed = asyncio.Event()
        self._updates: set[asyncio.Task[Counter[Unit]]] = set()
        self._next_charge: asyncio.TimerHandle | None = None

    async def check(self, *, has_price: bool = True) -> Verdict:
        """Refuse a request if a quota is spent, and count nothing."""
        balances = await self._ledger.balances(self.allowance)
        balances = [each for each in balances if has_price or each.unit != "budget"]
        return Verdict(balances, _spent(balances))

    async def admit(self, reservation: Reservation, *, is_new_request: bool) -> Verdict:
        """Make the reservation and count the request, or refuse it at no cost.

        If only running requests are in the way, wait for them, in order of arrival.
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

    async def refund_request(self) -> None:
        """Take back the count of a request that another account has refused."""
        await self._ledger.refund_request(self.allowance)

    def release(self, reservation: Reservation, used: Amounts) -> None:
        """End a reservation, and charge in the background for what is unpaid of `used`."""
        reservation.final = used
        if reservation in self._reservations:
            self._update_soon()

    async def aclose(self) -> None:
        await asyncio.gather(*self._updates)

    async def _try_to_admit(self, wanted: Reservation, is_new: bool) -> tuple[Verdict, bool]:
        """Return the verdict, and whether a refusal is for reservations alone."""
        # Shared before it is checked, so of two gateways at least one sees the other's.
        self._reservations.add(wanted)
        reserved = await asyncio.shield(self._update_soon())
        reserved -= Counter({unit: wanted.held(unit) for unit in reserved})
        units = {*wanted.demands, "requests"} if is_new else wanted.demands
        unspent = await self._ledger.balances(self.allowance)
        unspent = [each for each in unspent if each.unit in units]
        free = [each.less(reserved[each.unit], each.unit) for each in unspent]
        final = (
            _spent(unspent)
            or _spent([each for each in free if each.unit == "requests"])
            or _too_big(unspent, wanted)
        )
        refusal = final or _past_half(unspent, reserved, wanted) or self._all_reserved(free, wanted)
        counts_now = is_new and not (refusal or wanted.is_for_job)
        if counts_now and not await self._ledger.spend_request(self.allowance):
            # Another gateway has taken the last one meanwhile, or has tried to.
            free = await self._ledger.balances(self.allowance)
            final = _spent([each for each in free if each.unit in units])
            refusal = final or QuotaSpent(f"{self.allowance.whose} quota of requests is spent.")
        if not refusal:
            return Verdict([each.less(1, "requests") for each in free]), False
        self._reservations.discard(wanted)
        self._update_soon()
        return Verdict(free, refusal), not final

    def _all_reserved(self, free: list[Balance], wanted: Reservation) -> QuotaSpent | None:
        if short := _first_too_small(free, wanted):
            return QuotaSpent(
                f"{_name(short)} is reserved by running requests, which did not end in "
                f"{self._wait_seconds:g} seconds (--quota-wait). With a lower max_tokens, a "
                "request reserves less."
            )
        return None

    def _update_soon(self) -> asyncio.Task[Counter[Unit]]:
        task = asyncio.create_task(self._update())
        self._updates.add(task)
        task.add_done_callback(self._updates.discard)
        return task

    async def _update(self) -> Counter[Unit]:
        """Charge what is due, free what has ended, and return what all gateways still reserve."""
        async with self._updating:
            due = {each: each.due() for each in self._reservations}
            ended = {each for each in due if each.final is not None}
            if total := sum(due.values(), Counter[Unit]()):
                await self._ledger.spend(amounts_of(self.allowance, total))
            for reservation, amounts in due.items():
                reservation.charged += amounts
            self._reservations -= ended
            reserved = Counter[Unit]()
            for unit in {quota.unit for quota in self.allowance.quotas}:
                here = sum(each.held(unit) for each in self._reservations)
                reserved[unit] = here + await self._ledger.share_reserved(
                    self.allowance, unit, here
                )
        if ended:
            self._freed.set()
        if self._next_charge:
            self._next_charge.cancel()
        if self._reservations:
            loop = asyncio.get_running_loop()
            self._next_charge = loop.call_later(_CHARGE_SECONDS, self._update_soon)
        return reserved


def _name(balance: Balance) -> str:
    """Return the start of a sentence about a quota, such as `Your budget, 5 per 1 day,`."""
    kind = "budget" if balance.unit == "budget" else f"quota of {balance.unit}"
    return f"{balance.allowance.whose} {kind}, {balance.quota.text},"


def _spent(balances: list[Balance]) -> QuotaSpent | None:
    spent = [balance for balance in balances if not balance.remaining]
    if not spent:
        return None
    last = max(spent, key=lambda balance: balance.renews_at)
    return _until_renewal(last, f"{_name(last)} is spent.")


def _first_too_small(balances: list[Balance], wanted: Reservation) -> Balance | None:
    for balance in balances:
        demand = wanted.demands.get(balance.unit)
        if demand and balance.remaining <= demand.excess:
            return balance
    return None


def _too_big(unspent: list[Balance], wanted: Reservation) -> QuotaSpent | None:
    short = _first_too_small(unspent, wanted)
    if not short:
        return None
    demand = wanted.demands[short.unit]
    most, left = (in_users_unit(short.unit, each) for each in (demand.total, short.remaining))
    refusal = _until_renewal(
        short,
        f"{_name(short)} has {left:.12g} left, and this request may use {most:.12g}. Send fewer "
        "inputs, or lower n or max_tokens.",
    )
    refusal.is_retryable = short.quota.amount > demand.excess
    return refusal


def _past_half(unspent: list[Balance], reserved: Amounts, wanted: Reservation) -> QuotaSpent | None:
    """Keep half of what is unspent from jobs, for live requests. One may always run alone."""
    for balance in unspent:
        if not (wanted.is_for_job and balance.unit in wanted.demands and reserved[balance.unit]):
            continue
        if 2 * (reserved[balance.unit] + wanted.held(balance.unit)) > balance.remaining:
            return QuotaSpent(f"{_name(balance)} is half reserved by running requests.")
    return None


def _until_renewal(balance: Balance, reason: str) -> QuotaSpent:
    refusal = QuotaSpent(f"{reason} It renews in {balance.renews_in} s.")
    refusal.retry_after = balance.renews_in
    return refusal
