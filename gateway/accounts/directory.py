"""Says what a key of the file or a person may do, by the cluster file as it is now."""

import time
from collections.abc import Sequence
from dataclasses import replace

from cachetools import LRUCache

from corral.errors import CorralError, NotInTeam, Unavailable
from corral.gateway.accounts.callers import ANYONE, Caller, Grant, Via
from corral.gateway.accounts.credentials import Groups
from corral.gateway.accounts.keyring import Keyring
from corral.gateway.accounts.keys import Key
from corral.gateway.accounts.payers import Payer
from corral.gateway.accounts.people import People
from corral.gateway.accounts.teams import PERSON, Teams
from corral.gateway.fleet.fleet import Fleet
from corral.policy import Policy
from corral.runtime.database import Database
from corral.settings import GatewaySettings

_KEPT_CALLERS = 50_000
# A proxy repeats a person's groups with every request. Unchanged, they are stored this often.
_RENEWALS_IN_A_SESSION = 10


class Directory:
    """The key file, the people in the database, and the teams that the controller tells of."""

    def __init__(self, settings: GatewaySettings, database: Database, fleet: Fleet) -> None:
        self.keyring = Keyring(settings)
        self.people = People(database)
        self._fleet = fleet
        self._is_locked = self.keyring.is_locked or settings.sign_in
        self._policy = fleet.policy
        self._teams = Teams({})
        self._of_keys: dict[str, tuple[Key, Caller]] = {}
        self._of_people = LRUCache[tuple[object, ...], Caller](_KEPT_CALLERS)

    @property
    def policy(self) -> Policy:
        """The cluster file's policy, or an empty one if none is known."""
        self._follow_policy()
        return self._policy

    @property
    def is_locked(self) -> bool:
        """Whether strangers are refused. No later save of the file opens a gateway again."""
        self._follow_policy()
        return self._is_locked

    def of_key(self, key: Key) -> Caller:
        """Return a key of the file with its rights, or raise why it has none."""
        self._follow_policy()
        known, caller = self._of_keys.get(key.owner_id, (None, None))
        if known is not key or caller is None:
            if key.team:
                self.check_teams_are_known()
            caller = self._teams.of_key(key)
            self._of_keys[key.owner_id] = key, caller
        return caller

    def of_person(self, address: str, via: Via, key: str = "") -> Caller:
        """Return a person with their rights, or raise why they have none."""
        groups = self.people.groups_of(address)
        is_current = time.time() < groups.time + self.policy.sign_in.session_seconds
        names = groups.names if is_current else ()
        caller = self._of_people.get((address, names, via, key))
        if caller:
            return caller
        teams = self._teams
        if not teams.of_person(address, names) and teams.of_person(address, groups.names):
            raise NotInTeam(
                f"{address} is in a team by a group, which has not been confirmed for too long "
                "(sign_in.session_seconds). Sign in again, and your keys work again too."
            )
        caller = replace(self.admit(address, names), via=via, key=key)
        self._of_people[address, names, via, key] = caller
        return caller

    def of_proxied(self, address: str, groups: tuple[str, ...] | None) -> Caller:
        """Return the person whom a proxy names, with the groups that it gives, if it does."""
        if groups is not None:
            known, now = self.people.groups_of(address), time.time()
            renewal = known.time + self.policy.sign_in.session_seconds / _RENEWALS_IN_A_SESSION
            if groups != known.names or now > renewal:
                if not known.time:
                    self.admit(address, groups)  # Nothing is stored of a stranger.
                self.people.note_groups(address, Groups(groups, now))
        return self.of_person(address, "proxy")

    def admit(self, address: str, groups: Sequence[str]) -> Caller:
        """Return a person who has these groups, or refuse them if they are in no team."""
        self._follow_policy()
        self.check_teams_are_known()
        caller = self._teams.of_person(address, groups)
        if not caller:
            raise NotInTeam(f"{address} is in no team. Ask whoever runs this server to add you.")
        return caller

    def of_owner(self, owner_id: str, key_name: str) -> Caller | None:
        """Return the owner of a job with their rights as they are now, or None without any."""
        if not self.is_locked:
            return ANYONE if owner_id == ANYONE.id else None
        try:
            if owner_id.startswith(PERSON):
                via: Via = "key" if key_name else "session"
                return self.of_person(owner_id.removeprefix(PERSON), via, key_name)
            key = self.keyring.of_owner(owner_id)
            return self.of_key(key) if key and not (key.is_expired or key.proxy) else None
        except CorralError:
            return None

    def payer_for_job(self, owner_id: str, key_name: str, asked: str, model: str) -> Payer:
        """Return who pays for a job's use of a model, even if they have since lost their rights."""
        person = owner_id.removeprefix(PERSON) if owner_id.startswith(PERSON) else ""
        caller = self.of_owner(owner_id, key_name)
        caller = caller or Caller(owner_id, (), key=key_name, person=person)
        grant = caller.grant_for((asked, model)) or Grant()
        return Payer(caller, grant, model, self.policy.prices.get(model))

    def check_teams_are_known(self) -> None:
        if not self._fleet.has_policy:
            raise Unavailable(
                "The gateway knows no teams yet. They come from its controller's cluster file."
            )

    def _follow_policy(self) -> None:
        policy = self._fleet.policy
        if policy is self._policy:
            return
        self._policy = policy
        self._teams = Teams(policy.teams)
        self._is_locked |= bool(policy.teams)
        self._of_keys.clear()
        self._of_people.clear()
