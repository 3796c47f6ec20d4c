"""Finds the key that a client's secret stands for."""

import logging
import time
from pathlib import Path

from corral.errors import SetupError
from corral.gateway.accounts.key_file import KeyFile
from corral.gateway.accounts.keys import Key, digest
from corral.runtime.files import stamp_of

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 0.5


class Keyring:
    """Holds the keys from --api-key and from the key file, which it reloads on a change."""

    def __init__(self, secrets: list[str], file: str | None) -> None:
        if not all(secret.strip() and secret.isascii() for secret in secrets):
            raise SetupError("An --api-key is empty, or holds characters other than ASCII.")
        self.is_locked = bool(secrets or file)
        self._fixed = [
            Key(f"key-{number}", digest(secret)) for number, secret in enumerate(secrets, 1)
        ]
        self._path = Path(file).expanduser() if file else None
        self._stamp, self._next_check = stamp_of(self._path) if self._path else None, 0.0
        self._load()

    def find(self, secret: str) -> Key | None:
        """Return the key with this secret, expired or not, or None."""
        return self.with_hash(digest(secret))

    def with_hash(self, sha256: str) -> Key | None:
        """Return the key with this hash, expired or not, or None. Reload a changed file first."""
        if self._path and (now := time.monotonic()) > self._next_check:
            self._next_check = now + _RECHECK_SECONDS
            if (stamp := stamp_of(self._path)) != self._stamp:
                self._stamp = stamp
                try:
                    self._load()
                except SetupError as error:
                    log.error("%s The keys that it held before stay valid.", error)
        return self._keys.get(sha256)

    def _load(self) -> None:
        listed = KeyFile.read(self._path).keys if self._path else []
        self._keys = {key.sha256: key for key in (*self._fixed, *(listed or ()))}
