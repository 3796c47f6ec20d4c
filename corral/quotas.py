"""Quotas as people write them, such as `60/minute; 5000/day` or a budget of `12.50/month`."""

import functools
import re
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple

import limits
from pydantic import AfterValidator

Unit = Literal["tokens", "requests", "budget"]
UNITS: tuple[Unit, ...] = ("tokens", "requests", "budget")

NANO = 10**9
"""Money is counted in whole billionths of the prices' unit, so that its sums are exact."""

_BUDGET = re.compile(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*((?:/|per\b)[^,;|]*)")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]00")


class Quota(NamedTuple):
    """An amount of a unit that may be spent in each window of time."""

    unit: Unit
    amount: int
    seconds: int
    text: str


@functools.lru_cache(maxsize=1024)
def parse_quotas(unit: Unit, text: str | None) -> tuple[Quota, ...]:
    """Return the parts of a quota, or raise `ValueError`."""
    if not text:
        return ()
    if unit == "budget":
        return tuple(map(_parse_budget, text.split(";")))
    parts = limits.parse_many(text)
    return tuple(Quota(unit, part.amount, part.get_expiry(), str(part)) for part in parts)


def _parse_budget(text: str) -> Quota:
    found = _BUDGET.fullmatch(text)
    if not found or _THOUSANDS.fullmatch(found[1]):
        raise ValueError(text)
    amount, window = found[1], limits.parse(f"1 {found[2]}")
    spelling = amount + str(window).removeprefix("1")
    return Quota("budget", int(Decimal(amount) * NANO), window.get_expiry(), spelling)


def in_users_unit(unit: Unit, amount: int) -> float:
    """Return a count as people read it: money in the unit of the prices."""
    return amount / NANO if unit == "budget" else amount


def _check_quota(text: str) -> str:
    try:
        parse_quotas("tokens", text or "empty")
    except ValueError:
        raise ValueError("should be a quota such as 60/minute") from None
    return text


def _check_budget(text: str) -> str:
    try:
        parse_quotas("budget", text or "empty")
    except ValueError:
        raise ValueError(
            "should be an amount such as 200/month or 2.50/day, with no currency sign and no "
            "separator for thousands"
        ) from None
    return text


QuotaText = Annotated[str, AfterValidator(_check_quota)]
BudgetText = Annotated[str, AfterValidator(_check_budget)]
