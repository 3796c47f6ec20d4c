"""The names under which the database and Redis keep what was spent of quotas."""

import limits


def count_name(owner: str, unit: str, seconds: int) -> str:
    """Return the name of an owner's count. It leaves out the quota's amount, which may change."""
    return f"{owner}/{unit}/{seconds}"


def upgraded_name(old: str) -> str:
    """Return today's name for one of version 1, such as `LIMITER/OWNER/tokens/500/1/day`."""
    _, owner, unit, _, multiple, period = old.split("/")
    return count_name(owner, unit, limits.parse(f"1/{multiple} {period}").get_expiry())
