"""Tells callers who they are to the gateway, and who has used how much."""

import contextlib
import re
from dataclasses import asdict
from datetime import UTC, date, datetime, timedelta
from typing import Any

from starlette.responses import Response
from typing_extensions import TypedDict

from corral.errors import StoreUnavailable, quote
from corral.gateway.accounts.usage import read_usage
from corral.gateway.http.bodies import invalid_field
from corral.gateway.http.replies import json_reply
from corral.gateway.http.routing import Context, new_router

router = new_router("Fleet")

_GROUPS = ("day", "key", "model")
_AGO = re.compile(r"(\d{1,6}) ?([mhdw])")
_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_NAMED = {"today": "0d", "yesterday": "1d"}
_UNIX_TIME = re.compile(r"\d{9,11}(\.\d+)?|0")


class Me(TypedDict):
    key: str | None
    """The name of the caller's key, or null at a gateway without keys."""
    admin: bool
    models: list[str] | None
    """The models that the key is limited to, or null if it may use all."""
    requests: str | None
    """The key's quota of requests, such as `60/minute`."""
    tokens: str | None
    request_limits: dict[str, Any]
    """The limits on a request, under the names of their flags."""


@router.get("/me")
async def me(context: Context) -> Me:
    """Describe the caller's key, and the limits on its requests."""
    key, settings = context.key, context.services.settings
    limits = asdict(settings.limits)
    limits["max_buffered_bytes"] = settings.max_buffered_bytes
    limits["body_timeout"] = settings.body_timeout
    return Me(
        key=key.name if key else None,
        admin=bool(key and key.admin),
        models=key.models if key else None,
        requests=key.requests if key else None,
        tokens=key.tokens if key else None,
        request_limits=limits,
    )


@router.get("/usage")
async def usage(context: Context, since: str = "", until: str = "", by: str = "") -> Response:
    """Return the key's usage, or to an admin key everyone's.

    It is kept by the day in UTC. `since` and `until` are both included, and the reply names the
    days that they were taken as.
    """
    first, last = _day(since, "since"), _day(until, "until")
    groups = _groups(by or "key,model")
    if first and last and first > last:
        raise invalid_field("since", f"is {first}, which is after until, {last}.")
    services, key = context.services, context.key
    if services.database.exists:
        with contextlib.suppress(StoreUnavailable):  # A full database can still be read.
            await services.accounts.save()
    owner = None if key and key.admin else context.owner
    rows = await context.database.read(read_usage, owner, first, last, groups)
    return json_reply({"since": first, "until": last, "by": groups, "rows": rows})


def _groups(by: str) -> list[str]:
    groups = list(dict.fromkeys(name.strip().lower() for name in by.split(",")))
    if not set(groups) <= set(_GROUPS):
        raise invalid_field(
            "by", f"should list some of key, model and day, with commas; it was {quote(by)}."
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
