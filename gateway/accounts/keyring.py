"""Finds the key that a client's secret stands for."""

import logging
import time
from pathlib import Path

from corral.errors import SetupError
from corral.gateway.accounts.key_file import KeyFile
from corral.gateway.accounts.keys import Key, digest

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 0.5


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
