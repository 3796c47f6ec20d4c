"""Reads and writes the time at which a key expires."""

import re
from datetime import UTC, date, datetime, timedelta

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION_PART = re.compile(r"([0-9]+)([smhdw])")


def parse_time(value: object) -> datetime:
    """Return a date, a time or the ISO text of either as a time in UTC, or raise `ValueError`.

    A date is the start of that day. Without a zone, UTC is meant, so that all gateways agree.
    """
    if not isinstance(value, str | date):
        raise ValueError("it is neither a date nor a text")
    time = datetime.fromisoformat(str(value))
    try:
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except OverflowError as error:
        raise ValueError(error) from error


def parse_expiry(text: str, now: datetime) -> datetime:
    """Like `parse_time`, but also take a duration from now, such as `30d` or `1h30m`."""
    if not re.fullmatch(f"(?:{_DURATION_PART.pattern})+", text):
        return parse_time(text)
    seconds = sum(int(count) * _SECONDS[unit] for count, unit in _DURATION_PART.findall(text))
    try:
        return now.replace(microsecond=0) + timedelta(seconds=seconds)
    except OverflowError as error:
        raise ValueError(error) from error


def format_time(time: datetime) -> str:
    """Return a time as ISO text in UTC, such as `2031-01-31T18:00:00Z`."""
    return time.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")
