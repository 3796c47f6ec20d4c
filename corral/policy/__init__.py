"""The part of a cluster file that gateways apply: people, prices, routes and providers.

Whatever runs the file reports it to the controller, which passes it on as it is. It holds no
secret, only the names of variables.
"""

from collections.abc import Collection, Mapping
from typing import TypeVar

from corral.policy.fields import Section
from corral.policy.models import HostedEntry, Price
from corral.policy.people import SignIn, Team, TeamName
from corral.policy.routes import Route, Traits, mixing_fault, paths_from

T = TypeVar("T")


class Policy(Section):
    """All that gateways are told of a cluster file, beside the models that workers run."""

    sign_in: SignIn = SignIn()
    teams: dict[TeamName, Team] = {}
    routes: dict[str, Route] = {}
    prices: dict[str, Price] = {}
    """By each name of a model."""
    hosted: dict[str, HostedEntry] = {}

    @property
    def secrets(self) -> list[str]:
        """The `env:NAME` of each secret that gateways need for it."""
        named = [entry.provider.key for entry in self.hosted.values()]
        named.append(self.sign_in.oidc.client_secret if self.sign_in.oidc else None)
        return [reference for reference in named if reference]

    def with_people_of(self, other: "Policy") -> "Policy":
        return self.model_copy(update={"sign_in": other.sign_in, "teams": other.teams})

    def as_far_as_ready(
        self, earlier: "Policy", ready: Collection[str], coming: Collection[str] = ()
    ) -> "Policy":
        """Return this policy, but with each name as it was until its new models are ready.

        `coming` has the names of the file's own models, which may have been routes' or providers'.
        """
        in_use = {*earlier.routes, *earlier.hosted, *ready} & {*self.routes, *coming}
        usable = {*ready, *self.hosted}
        waiting = {name for name in in_use if not self._new_models(name, earlier) <= usable}
        if not waiting:
            return self
        # Whatever a waiting name has led through stays too.
        changed = {*self.routes, *usable} - waiting
        policy = self.model_copy()
        policy.routes = _without(earlier.routes, changed) | _without(self.routes, waiting)
        policy.hosted = _without(earlier.hosted, changed) | self.hosted
        policy.prices = earlier.prices | self.prices
        return policy

    def mixing_faults(self, local: Mapping[str, Traits]) -> dict[str, str]:
        """Return why each route that mixes models is wrong, given the local ones that are known."""
        traits = dict(local)
        for name, entry in self.hosted.items():
            traits[name] = Traits(name, entry.provider.kind, entry.fingerprint)
        faults = {}
        for route in self.routes:
            names = [path[-1] for path in paths_from(self.routes, route)]
            if fault := mixing_fault(route, (traits[name] for name in names if name in traits)):
                faults[route] = fault
        return faults

    def _new_models(self, name: str, earlier: "Policy") -> set[str]:
        """Return the models that a name leads to, but for those that it led to as a route."""
        known = earlier._members(name) if name in earlier.routes else set()
        return self._members(name) - known

    def _members(self, name: str) -> set[str]:
        return {path[-1] for path in paths_from(self.routes, name, with_fallbacks=False)}


def _without(entries: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    return {name: entry for name, entry in entries.items() if name not in names}
