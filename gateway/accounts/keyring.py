"""Finds the key that a client's secret stands for, and follows the changes of the key file."""

import asyncio
import logging
import os
import time
from pathlib import Path

from corral.errors import SetupError
from corral.gateway.accounts.key_file import KeyFile, listed_hashes
from corral.gateway.accounts.keys import Key, SoleSharedKey, digest
from corral.protocol.cluster_token import MONITOR_VARIABLE
from corral.runtime.files import stamp_of
from corral.secret_values import CLIENT_KEY_VARIABLE, secret_value
from corral.settings import GatewaySettings

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 0.05
_POLL_SECONDS = 0.2
# A file that an editor is saving may be missing or half written for a moment.
_SAVE_SECONDS = 0.2


class Keyring:
    """Holds the keys from --api-key and from the key file."""

    def __init__(self, settings: GatewaySettings) -> None:
        if settings.keys is not None and not settings.keys.strip():
            raise SetupError("--keys is empty. Name the key file.")
        self._shared = _shared_keys(settings)
        self._path = Path(settings.keys).expanduser() if settings.keys else None
        self.is_locked = bool(self._shared or self._path)
        if (self.is_locked or settings.sign_in) and os.environ.get(MONITOR_VARIABLE):
            sha256 = digest(os.environ[MONITOR_VARIABLE])
            self._shared.append(Key(name="supervisor", sha256=sha256, monitor=True))
        self._stamp = stamp_of(self._path) if self._path else None
        self._next_check = 0.0
        self._reloading: asyncio.Task[None] | None = None
        self._use(KeyFile.read(self._path).keys if self._path else [])

    async def find(self, secrets: list[str]) -> list[Key]:
        """Return the keys with these secrets, expired or not, as the file has them now.

        A key that is known waits only for a moment while a long file is read again.
        """
        hashes = [digest(secret) for secret in secrets]
        reloading = self._reload_if_changed()
        if reloading:
            is_known = any(each in self._by_hash for each in hashes)
            await asyncio.wait([reloading], timeout=_RECHECK_SECONDS if is_known else None)
        return [self._by_hash[each] for each in hashes if each in self._by_hash]

    def of_owner(self, owner_id: str) -> Key | None:
        """Return an owner's present key, expired or not, or None if it has been revoked."""
        return self._by_owner.get(owner_id)

    async def watch(self) -> None:
        """Read the key file again whenever it changes, until cancelled."""
        while self._path:
            await asyncio.sleep(_POLL_SECONDS)
            self._reload_if_changed()

    def _reload_if_changed(self) -> asyncio.Task[None] | None:
        """Return the task that is reading the file, if one is."""
        if self._reloading and not self._reloading.done():
            return self._reloading
        now = time.monotonic()
        if not self._path or now < self._next_check:
            return None
        self._next_check = now + _RECHECK_SECONDS
        if stamp_of(self._path) == self._stamp:
            return None
        self._reloading = asyncio.create_task(self._reload(self._path))
        return self._reloading

    async def _reload(self, path: Path) -> None:
        try:
            await self._read(path)
            return
        except SetupError:
            await asyncio.sleep(_SAVE_SECONDS)
        try:
            await self._read(path)
        except SetupError as error:
            remaining = await asyncio.to_thread(listed_hashes, path)
            self._use([key for key in self._listed if key.sha256 in remaining])
            log.error(
                "%s Until that is mended, the %d keys whose hashes are still in it stay as they "
                "were, and all others are refused.",
                error,
                len(self._listed),
            )

    async def _read(self, path: Path) -> None:
        self._stamp = stamp_of(path)
        file = await asyncio.to_thread(KeyFile.read, path)
        if stamp_of(path) == self._stamp:  # Half of an entry may lack its limits.
            self._use(file.keys)

    def _use(self, listed: list[Key]) -> None:
        # Once the file has had a key, only the file decides about it.
        ever_listed = {key.sha256 for key in listed} | {key.owner_id for key in listed}
        self._shared = [key for key in self._shared if key.sha256 not in ever_listed]
        self._listed = listed
        self._by_hash = {key.sha256: key for key in (*self._shared, *listed)}
        self._by_owner = {key.owner_id: key for key in self._by_hash.values()}


def has_keys(settings: GatewaySettings) -> bool:
    """Return whether a gateway will ask for keys, or raise what is wrong with them."""
    return Keyring(settings).is_locked


def may_listen_anywhere(settings: GatewaySettings) -> bool:
    """Return whether a gateway refuses strangers, or has been told to serve them."""
    return has_keys(settings) or settings.sign_in or settings.access.no_auth


def _shared_keys(settings: GatewaySettings) -> list[Key]:
    """Return the keys of --api-key. Beside a key file, the clients' variable makes none."""
    secrets = []
    for value in settings.api_key:
        if not (settings.keys and value == f"env:{CLIENT_KEY_VARIABLE}"):
            secrets.append(secret_value(value).strip())
    if not all(secret and secret.isascii() and secret.isprintable() for secret in secrets):
        raise SetupError("An --api-key is empty, or holds other characters than printable ASCII.")
    kind = SoleSharedKey if len(set(secrets)) == 1 else Key
    return [
        kind(name=f"key-{number}", sha256=digest(secret))
        for number, secret in enumerate(secrets, 1)
    ]
