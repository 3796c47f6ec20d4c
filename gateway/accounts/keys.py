"""An API key with its permissions and quotas. Corral keeps its hash, never the key."""

import hashlib
import re
from datetime import UTC, datetime
from typing import Annotated

import limits
from msgspec import Meta, Struct


class Key(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """An API key's name and hash, what it may do and until when, and its quotas."""

    name: str
    sha256: str
    models: list[str] | None = None
    """The models that it may use. None allows all."""
    requests: str | None = None
    """A quota, such as `60/minute` or `60/minute; 5000/day`."""
    tokens: str | None = None
    admin: bool = False
    """It sees everyone's usage."""
    monitor: bool = False
    """It reads /metrics and /status, and nothing else."""
    expires: Annotated[datetime, Meta(tz=True)] | None = None
    """The time from which it is refused."""

    def __post_init__(self) -> None:
        # Neither is quoted, because the key itself may have been put there.
        if not re.fullmatch(r"[\w.@-]{1,64}", self.name):
            raise ValueError("a name has 1 to 64 letters, digits or characters of _.@-")
        if not re.fullmatch(r"[0-9a-f]{64}", self.sha256):
            raise ValueError("sha256 should be the key's hash, as 64 characters of 0-9 and a-f")
        for quota in (self.requests, self.tokens):
            try:
                limits.parse_many("1/day" if quota is None else quota)
            except ValueError:
                raise ValueError(f"{quota!r} is not a quota such as 60/minute") from None
        if self.monitor and (self.admin or self.models is not None or self.requests or self.tokens):
            raise ValueError("a monitor key takes none of admin, models, requests and tokens")

    @property
    def cache_salt(self) -> str:
        """What keeps this key's prompts apart from others' in prefix caches."""
        return digest(f"cache {self.sha256}")[:32]

    @property
    def is_expired(self) -> bool:
        return self.expires is not None and self.expires <= datetime.now(UTC)

    def allows(self, model: str) -> bool:
        return self.models is None or model in self.models


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()
