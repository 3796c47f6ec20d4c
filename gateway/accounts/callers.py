"""Who has sent a request, which models they may use, and whose quotas pay for it."""

import functools
from dataclasses import dataclass
from typing import Literal

from corral.gateway.accounts.keys import Key, digest
from corral.policy.people import Quotas
from corral.policy.routes import Path
from corral.quotas import UNITS, Quota, parse_quotas

ALL = "*"
"""In a list of models, it stands for all that the caller could use without that list."""

Via = Literal["session", "proxy", "key"]
Holder = Literal["key", "person", "team"]


@dataclass(frozen=True)
class Allowance:
    """The quotas of a key, of a team, or of a person in a team."""

    id: str
    """What its counts are stored under."""
    holder: Holder
    team: str
    quotas: tuple[Quota, ...]

    @classmethod
    def of(cls, id: str, holder: Holder, team: str, limits: Quotas | Key) -> "Allowance":
        quotas = (quota for unit in UNITS for quota in parse_quotas(unit, getattr(limits, unit)))
        return cls(id, holder, team, tuple(quotas))

    @property
    def whose(self) -> str:
        """What a sentence about its quotas begins with."""
        if self.holder == "team":
            return f"The team {self.team}'s"
        return "Your" if self.holder == "person" else "This key's"


@dataclass(frozen=True)
class Grant:
    """Models that a caller may use, and the allowances that each use counts towards."""

    team: str = ""
    models: tuple[str, ...] | None = None
    """None allows all of Corral's own, and every route."""
    allowances: tuple[Allowance, ...] = ()
    """The caller's own comes before the team's, and none is without quotas."""
    named: frozenset[str] | None = frozenset()
    """The names by which prompts may go to a provider. None is for whoever runs the gateway."""

    @classmethod
    def of(cls, listed: list[str] | None) -> "Grant":
        """Return the grant of a key's or a team's `models`."""
        models = None if listed is None or ALL in listed else tuple(listed)
        return cls(models=models, named=frozenset(listed or ()) - {ALL})

    def allows(self, model: str) -> bool:
        return self.models is None or model in self.models

    def within(self, team: "Grant") -> "Grant":
        """Return the models that both a key and its team have."""
        if self.models is None and not self.named:
            return team
        models = team.models if self.models is None else tuple(filter(team.allows, self.models))
        return Grant(models=models, named=(self.named or frozenset()) & (team.named or frozenset()))


@dataclass(frozen=True)
class Caller:
    """An owner, which is a key of the file or a person, with the rights that it has now."""

    id: str
    """What its data and usage are stored under, whichever secret or session proves it."""
    grants: tuple[Grant, ...]
    """A person has one for each of their teams, in the file's order."""
    via: Via | None = None
    key: str = ""
    """The name of the key that it was proved by."""
    person: str = ""
    is_admin: bool = False
    """It sees everyone's usage and keys."""
    is_operator: bool = False
    """It may remove models and read the metrics."""
    is_monitor: bool = False

    @property
    def tenant(self) -> str:
        """The name under which it takes turns. All of a person's keys share it."""
        return self.id if self.person else self.key

    @property
    def subject(self) -> str:
        """What a message calls it."""
        return self.person or "This key"

    @property
    def teams(self) -> list[str]:
        return [grant.team for grant in self.grants if grant.team]

    @property
    def models(self) -> list[str] | None:
        """The models that it is limited to, or None if it may use all."""
        if any(grant.models is None for grant in self.grants):
            return None
        return list(dict.fromkeys(name for grant in self.grants for name in grant.models or ()))

    @functools.cached_property
    def cache_salt(self) -> str:
        """What keeps its prompts apart from others' in prefix caches."""
        return digest(f"cache {self.id}")[:32] if self.via else ""

    def grant_for(self, path: Path, *, is_hosted: bool = False) -> Grant | None:
        """Return the first grant that allows a way to a model. That one pays for it.

        A provider's model takes a grant that names it, or a route on the way.
        """
        for grant in self.grants:
            is_named = grant.named is None or not grant.named.isdisjoint(path)
            if grant.allows(path[0]) and (is_named or not is_hosted):
                return grant
        return None


ANYONE = Caller("anyone", (Grant(named=None),), is_operator=True)
"""Every caller of a gateway that asks for no key and no sign-in."""

STRANGER = Caller("stranger", ())
"""Whoever calls an open route of any other gateway, or has not been identified yet."""
