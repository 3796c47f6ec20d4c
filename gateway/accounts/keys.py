"""An API key with its permissions and quotas. Corral keeps its hash, never the key."""

import hashlib
import re
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from corral.policy.people import TeamName
from corral.quotas import BudgetText, QuotaText

NAME = re.compile(r"[\w.@-]{1,64}")

# Python takes more, such as 18:0005:00, which is a time whose zone has lost its sign.
_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d(:\d\d){0,2}(\.\d+)?(Z|[+-]\d\d(:?\d\d)?)?)?")

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION_PART = re.compile(r"([0-9]+)([smhdw])")


def _name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError("is not valid: a name has 1 to 64 letters, digits or characters of _.@-")
    return name


def _hash(sha256: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", sha256):
        raise ValueError("should be a key's hash, as 64 characters of 0-9 and a-f")
    return sha256


def _time(value: object) -> datetime:
    expected = "Expected a date such as 2031-01-31, or a time such as 2031-01-31T18:00:00Z"
    if not _TIME.fullmatch(str(value)):
        raise ValueError(f"is not valid. {expected}")
    try:
        return parse_time(value)
    except ValueError:
        raise ValueError(f"is a time that does not exist. {expected}") from None


Hash = Annotated[str, AfterValidator(_hash)]


class Key(BaseModel):
    """An API key's name and hash, what it may do and until when, and its quotas."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Annotated[str, AfterValidator(_name)]
    sha256: Hash
    owner: Hash | None = None
    """The hash of its first secret, once that has been replaced."""
    models: list[str] | None = None
    """The models that it may use. None allows all."""
    requests: QuotaText | None = None
    """Such as `60/minute` or `60/minute; 5000/day`."""
    tokens: QuotaText | None = None
    budget: BudgetText | None = None
    team: TeamName | None = None
    """The team whose models it has, and towards whose shared quotas it counts."""
    admin: bool = False
    """It is an operator's, and sees everyone's usage."""
    monitor: bool = False
    """It reads /metrics and /status, and nothing else."""
    proxy: bool = False
    """It has no rights of its own, and names a person in each request."""
    expires: Annotated[datetime, BeforeValidator(_time)] | None = None
    """The time from which it is refused."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        has_limits = self.models is not None or self.requests or self.tokens or self.budget
        has_rights = self.admin or self.team or has_limits
        if self.monitor and self.proxy:
            raise ValueError("has a conflict: a key is either a monitor's or a proxy's")
        if has_rights and (self.monitor or self.proxy):
            raise ValueError(
                f"has a conflict: a {'monitor' if self.monitor else 'proxy'} key takes none of "
                "admin, models, requests, tokens, budget and team"
            )
        return self

    @property
    def owner_id(self) -> str:
        """What its data, usage and counts are stored under. A new secret does not change it."""
        return self.owner or self.sha256

    @property
    def is_operator(self) -> bool:
        """Whether it may remove models and read the metrics."""
        return self.admin

    @property
    def is_expired(self) -> bool:
        return self.expires is not None and self.expires <= datetime.now(UTC)


class SoleSharedKey(Key):
    """A gateway's only --api-key, which whoever started the gateway has chosen."""

    @property
    def is_operator(self) -> bool:
        return True


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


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
