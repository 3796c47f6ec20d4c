"""The part of a cluster file that gateways apply: people, prices, routes and providers.

Whatever runs the file reports it to the controller, which passes it on as it is. It holds no
secret, only the names of variables.
"""

from collections.abc import Collection, Mapping

from corral.policy.fields import Section
from corral.policy.models import HostedEntry, Price
from corral.policy.people import SignIn, Team, TeamName
from corral.policy.routes import Route, Traits, mixing_fault, paths_from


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

    def as_far_as_ready(self, earlier: "Policy", ready: Collection[str]) -> "Policy":
        """Return this policy, but with a route as it was until its new models are ready."""

        def models_of(policy: Policy, route: str) -> set[str]:
            return {path[-1] for path in paths_from(policy.routes, route, with_fallbacks=False)}

        waiting = {}
        for name in self.routes.keys() & earlier.routes.keys():
            new = models_of(self, name) - models_of(earlier, name)
            if any(model not in ready and model not in self.hosted for model in new):
                waiting[name] = earlier.routes[name]
        if not waiting:
            return self
        policy = self.model_copy()
        policy.routes = self.routes | waiting
        policy.prices = earlier.prices | self.prices
        policy.hosted = earlier.hosted | self.hosted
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
