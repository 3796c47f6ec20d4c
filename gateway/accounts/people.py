"""A gateway's copy of people's sessions, keys and groups, so that no request needs the database."""

import asyncio
import contextlib
from collections import defaultdict

from corral.errors import StoreUnavailable
from corral.gateway.accounts.credentials import Credential, Groups, read_changes, save_groups
from corral.gateway.accounts.keys import digest
from corral.runtime.database import Database
from corral.runtime.waiting import wait_at_most

_POLL_SECONDS = 1
# However many wrong secrets come, the database is asked no more often than this.
_LEAST_PAUSE_SECONDS = 0.05
_LONGEST_WAIT_SECONDS = 2


class People:
    """Follows the database's changes. While that is away, the copy stays as it was."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._by_hash: dict[str, Credential] = {}
        self._hashes_of = defaultdict[str, list[str]](list)
        self._groups: dict[str, Groups] = {}
        self._unsaved: dict[str, Groups] = {}
        self._newest_change: int | None = None
        self._is_wanted = asyncio.Event()
        self._next_read = asyncio.Event()
        """Is set when the next read to begin has ended."""

    async def find(self, secret: str) -> Credential | None:
        """Return the credential with this secret, expired or not."""
        sha256 = digest(secret)
        if sha256 not in self._by_hash and self._database.exists:
            await self.catch_up()  # Another gateway may just have made it.
            if self._newest_change is None:
                raise StoreUnavailable("The gateway has not read its people from the database yet.")
        return self._by_hash.get(sha256)

    def groups_of(self, address: str) -> Groups:
        return self._groups.get(address) or Groups()

    def note_groups(self, address: str, groups: Groups) -> None:
        """Take a proxy's word on a person's groups now, and store it soon."""
        self._groups[address] = groups
        if self._database.exists:
            self._unsaved[address] = groups

    async def catch_up(self) -> None:
        """Wait until the copy has all that was stored before this call, or for a moment."""
        self._is_wanted.set()
        await wait_at_most(_LONGEST_WAIT_SECONDS, self._next_read.wait())

    async def watch(self) -> None:
        """Keep the copy current, until cancelled."""
        while True:
            self._is_wanted.clear()
            this_read, self._next_read = self._next_read, asyncio.Event()
            with contextlib.suppress(StoreUnavailable):  # The database has logged it.
                await self._save()
            with contextlib.suppress(StoreUnavailable):
                await self._read()
            this_read.set()
            await asyncio.sleep(_LEAST_PAUSE_SECONDS)
            await wait_at_most(_POLL_SECONDS, self._is_wanted.wait())

    async def _save(self) -> None:
        if saving := dict(self._unsaved):
            await self._database.write(save_groups, saving)
            for address, groups in saving.items():
                if self._unsaved[address] is groups:
                    del self._unsaved[address]

    async def _read(self) -> None:
        after = self._newest_change or 0
        changes = await self._database.read(read_changes, after)
        if changes.number < after:  # A backup has been restored.
            changes = await self._database.read(read_changes, 0)
            self._by_hash.clear()
        for address, groups in changes.groups.items():
            self._groups[address] = self._unsaved.get(address, groups)
            for sha256 in self._hashes_of.pop(address, ()):
                self._by_hash.pop(sha256, None)
        for credential in changes.credentials:
            self._by_hash[credential.sha256] = credential
            self._hashes_of[credential.person].append(credential.sha256)
        self._newest_change = changes.number
