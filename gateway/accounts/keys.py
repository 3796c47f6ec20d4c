"""API keys, and the file that lists them. It holds their hashes, never the keys."""

import hashlib
import logging
import time
from pathlib import Path
from typing import Annotated, Literal

import limits
import msgspec
from msgspec import Meta, Struct

from corral.errors import SetupError

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 0.5


class Key(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"^[\w.@-]{1,64}\Z")]
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    models: list[str] | None = None
    """None allows all."""
    requests: str | None = None
    """A quota, such as `60/minute` or `60/minute; 5000/day`."""
    tokens: str | None = None

    def __post_init__(self) -> None:
        for quota in (self.requests, self.tokens):
            try:
                limits.parse_many("1/day" if quota is None else quota)
            except ValueError:
                raise ValueError(f"{quota!r} is not a quota such as 60/minute") from None

    def allows(self, model: str) -> bool:
        return self.models is None or model in self.models


class KeyFile(Struct, forbid_unknown_fields=True):
    version: Literal[1]
    keys: list[Key] | None = None
    """Null once the last entry is deleted."""

    def __post_init__(self) -> None:
        keys = self.keys or []
        if any(
            len({getattr(key, field) for key in keys}) < len(keys) for field in ("name", "sha256")
        ):
            raise ValueError("two keys have the same name or the same hash")

    @classmethod
    def read(cls, path: Path) -> "KeyFile":
        try:
            return msgspec.yaml.decode(path.read_bytes(), type=cls)
        except OSError as error:
            raise SetupError(
                f"Cannot read {path}: {error.strerror}. `corral key NAME --keys {path}` makes it."
            ) from error
        except msgspec.ValidationError as error:
            raise SetupError(f"{path} is not a valid key file: {error}.") from error
        except msgspec.DecodeError as error:
            # Not the parser's message, which quotes a line that may hold a key.
            line = getattr(getattr(error.__cause__, "problem_mark", None), "line", 0) + 1
            raise SetupError(f"{path} is not valid YAML, at line {line}.") from None


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


class Keyring:
    """The keys from the flags, and those of a file as it is now."""

    def __init__(self, secrets: list[str], file: str | None) -> None:
        if not all(secret.strip() and secret.isascii() for secret in secrets):
            raise SetupError("An --api-key is empty, or holds characters other than ASCII.")
        self.is_locked = bool(secrets or file)
        self._fixed = [
            Key(f"key-{number}", digest(secret)) for number, secret in enumerate(secrets, 1)
        ]
        self._path = Path(file).expanduser() if file else None
        self._seen, self._next_look = self._stamp(), 0.0
        self._load()

    def find(self, secret: str) -> Key | None:
        if self._path and (now := time.monotonic()) > self._next_look:
            self._next_look = now + _RECHECK_SECONDS
            if (stamp := self._stamp()) != self._seen:
                self._seen = stamp
                try:
                    self._load()
                except SetupError as error:
                    log.error("%s The keys that it held before stay valid.", error)
        return self._keys.get(digest(secret))

    def _load(self) -> None:
        listed = KeyFile.read(self._path).keys if self._path else []
        self._keys = {key.sha256: key for key in (*self._fixed, *(listed or ()))}

    def _stamp(self) -> tuple[int, ...]:
        try:
            status = self._path.stat() if self._path else None
        except OSError:
            return ()
        return (status.st_mtime_ns, status.st_size, status.st_ino) if status else ()
