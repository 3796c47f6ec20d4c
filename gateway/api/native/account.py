"""Tells callers who they are to the gateway, and who has used how much."""

import contextlib
import re
from dataclasses import asdict
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any

from fastapi import Query
from starlette.responses import Response
from typing_extensions import TypedDict

from corral.errors import StoreUnavailable, quote
from corral.gateway.accounts.callers import Holder, Via
from corral.gateway.accounts.usage import read_usage
from corral.gateway.generation.context import RequestContext
from corral.gateway.http.bodies import invalid_field
from corral.gateway.http.replies import json_reply
from corral.gateway.http.routing import Context, new_router
from corral.quotas import Unit, in_users_unit

router = new_router("Fleet")

_GROUPS = ("day", "key", "person", "team", "model")
_AGO = re.compile(r"(\d{1,6}) ?([mhdw])")
_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_NAMED = {"today": "0d", "yesterday": "1d"}
_UNIX_TIME = re.compile(r"\d{9,11}(\.\d+)?|0")


class Limit(TypedDict):
    of: Holder
    team: str | None
    unit: Unit
    quota: str
    """Such as `60 per 1 minute`."""
    limit: float
    remaining: float
    renews_in: int
    """The seconds until its window ends."""


class Me(TypedDict):
    person: str | None
    """The caller's address, or null for a key of the key file."""
    teams: list[str]
    key: str | None
    """The name of the key that was sent, if it is the caller's own."""
    via: Via | None
    """What has proved the caller. It is null at a gateway that asks for nothing."""
    admin: bool
    models: list[str] | None
    """The models that the caller is limited to, or null if they may use all."""
    requests: str | None
    """For a key of the key file: its quota of requests, such as `60/minute`."""
    tokens: str | None
    limits: list[Limit]
    """The quotas and budgets that the caller counts towards, with what is left of them."""
    request_limits: dict[str, Any]
    """The limits on a request, under the names of their flags."""


@router.get("/me")
async def me(
    context: Context,
    limits: Annotated[bool, Query(description="false leaves `limits` empty.")] = True,
) -> Me:
    """Describe the caller, what is left of their quotas, and the limits on their requests."""
    caller, settings = context.caller, context.services.settings
    key = context.services.directory.keyring.of_owner(caller.id)
    request_limits = asdict(settings.limits)
    request_limits["max_buffered_bytes"] = settings.max_buffered_bytes
    request_limits["body_timeout"] = settings.body_timeout
    request_limits["max_file_bytes"] = settings.storage.max_file_bytes
    return Me(
        person=caller.person or None,
        teams=caller.teams,
        key=caller.key or None,
        via=caller.via,
        admin=caller.is_admin,
        models=caller.models,
        requests=key.requests if key else None,
        tokens=key.tokens if key else None,
        limits=await _limits(context) if limits else [],
        request_limits=request_limits,
    )


async def _limits(context: RequestContext) -> list[Limit]:
    balances = []
    for grant in context.models.grants_in_use():
        for allowance in grant.allowances:
            balances += (await context.services.accounts.of(allowance).check()).balances
    return [
        Limit(
            of=each.allowance.holder,
            team=each.allowance.team or None,
            unit=each.unit,
            quota=each.quota.text,
            limit=in_users_unit(each.unit, each.quota.amount),
            remaining=in_users_unit(each.unit, each.remaining),
            renews_in=each.renews_in,
        )
        for each in balances
    ]


@router.get("/usage")
async def usage(context: Context, since: str = "", until: str = "", by: str = "") -> Response:
    """Return the caller's usage and its cost, or to an admin everyone's.

    It is kept by the day in UTC. `since` and `until` are both included, and the reply names the
    days that they were taken as.
    """
    first, last = _day(since, "since"), _day(until, "until")
    services = context.services
    groups = _groups(by or "key,model")
    # Two people's keys may have one name, which a key of the file may have too.
    if services.directory.policy.teams and "key" in groups and "person" not in groups:
        groups.insert(groups.index("key"), "person")
    if first and last and first > last:
        raise invalid_field("since", f"is {first}, which is after until, {last}.")
    if services.database.exists:
        with contextlib.suppress(StoreUnavailable):  # A full database can still be read.
            await services.accounts.save()
    owner = None if context.caller.is_admin else context.owner
    rows = await context.database.read(read_usage, owner, first, last, groups)
    return json_reply({"since": first, "until": last, "by": groups, "rows": rows})


def _groups(by: str) -> list[str]:
    groups = list(dict.fromkeys(name.strip().lower() for name in by.split(",")))
    if not set(groups) <= set(_GROUPS):
        raise invalid_field(
            "by",
            f"should list some of key, person, team, model and day, with commas; "
            f"it was {quote(by)}.",
        )
    return groups


def _day(when: str, param: str) -> date | None:
    if not (text := when.strip()):
        return None
    try:
        if ago := _AGO.fullmatch(_NAMED.get(text.lower(), text.lower())):
            return (datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: int(ago[1])})).date()
        if _UNIX_TIME.fullmatch(text):
            return datetime.fromtimestamp(float(text), UTC).date()
        moment = datetime.fromisoformat(text)
        return (moment.astimezone(UTC) if moment.tzinfo else moment).date()
    except (ValueError, OverflowError):
        raise invalid_field(
            param,
            f"should be a date such as 2026-01-31, today, yesterday, or a time ago such "
            f"as 7d; it was {quote(when)}.",
        ) from None
