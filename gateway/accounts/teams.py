"""Works out the rights of people and keys from the cluster file's teams."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from corral.errors import NotInTeam
from corral.gateway.accounts.callers import Allowance, Caller, Grant
from corral.gateway.accounts.keys import Key, SoleSharedKey
from corral.policy.people import GROUP, Team

PERSON = "person:"
"""What a person's id begins with. Their address follows."""


class Teams:
    """The teams of one version of the cluster file."""

    def __init__(self, teams: Mapping[str, Team]) -> None:
        self._teams = teams
        self._places = {name: place for place, name in enumerate(teams)}
        self._by_member = defaultdict[str, list[str]](list)
        self._shared: dict[str, Allowance] = {}
        for name, team in teams.items():
            self._shared[name] = Allowance.of(f"team:{name}", "team", name, team)
            for member in team.members:
                self._by_member[member].append(name)

    def of_person(self, address: str, groups: Collection[str]) -> Caller | None:
        """Return a person with the rights of all their teams, or None if they are in none."""
        members = [address, f"*@{address.rpartition('@')[2]}"]
        members += [GROUP + group for group in groups]
        if address.startswith(GROUP):  # An address cannot pass for a group.
            del members[0]
        names = {name for member in members for name in self._by_member.get(member, ())}
        if not names:
            return None
        grants = [
            self._grant(address, name) for name in sorted(names, key=self._places.__getitem__)
        ]
        is_admin = any(self._teams[name].admin for name in names)
        return Caller(
            PERSON + address, tuple(grants), person=address, is_admin=is_admin, is_operator=is_admin
        )

    def of_key(self, key: Key) -> Caller:
        """Return a key of the file with its rights, which its team's may narrow."""
        own = Allowance.of(key.owner_id, "key", key.team or "", key)
        grant = Grant(named=None) if isinstance(key, SoleSharedKey) else Grant.of(key.models)
        allowances = [own]
        if key.team:
            if key.team not in self._teams:
                raise NotInTeam(f"This key's team, {key.team}, is not in the cluster file.")
            grant = grant.within(Grant.of(self._teams[key.team].models))
            allowances.append(self._shared[key.team])
        grant = replace(grant, team=key.team or "", allowances=_with_quotas(*allowances))
        return Caller(
            key.owner_id,
            (grant,),
            via="key",
            key=key.name,
            is_admin=key.admin,
            is_operator=key.is_operator,
            is_monitor=key.monitor,
        )

    def _grant(self, address: str, name: str) -> Grant:
        team = self._teams[name]
        own = Allowance.of(f"{PERSON}{address} in {name}", "person", name, team.each)
        allowances = _with_quotas(own, self._shared[name])
        return replace(Grant.of(team.models), team=name, allowances=allowances)


def _with_quotas(*allowances: Allowance) -> tuple[Allowance, ...]:
    return tuple(each for each in allowances if each.quotas)
