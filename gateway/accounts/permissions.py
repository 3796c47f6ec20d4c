"""Decides which models a caller may see and use, and whether they are an operator."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from corral.errors import (
    Forbidden,
    InvalidRequest,
    ModelNotFound,
    RouteForbidden,
    Unavailable,
    quote,
)
from corral.gateway.accounts.callers import Caller, Grant
from corral.gateway.fleet.fleet import Fleet
from corral.gateway.fleet.hosted import Hosted
from corral.gateway.fleet.pool import Pool
from corral.policy.routes import Path, draw, mixing_fault, paths_from
from corral.protocol.profile import Kind

Opening = Callable[[], str]
"""Returns the text that a conversation begins with, which stays the same as it goes on."""


class Candidate(NamedTuple):
    """A model that may answer a request, and the grant that would pay for it."""

    name: str
    grant: Grant


@dataclass(frozen=True)
class AllowedModels:
    """The fleet's models and routes as one caller sees them."""

    fleet: Fleet
    caller: Caller

    def allows(self, name: str) -> bool:
        return any(map(self._grant, self.fleet.paths_from(name)))

    def all(self) -> list[Pool]:
        """Return the pools that the caller may ask for by their own names."""
        return [pool for pool in self.fleet.pools() if self.allows(pool.name)]

    def behind(self, name: str, *, with_fallbacks: bool = True) -> list[Pool | Hosted]:
        """Return the models that may answer the caller under a name."""
        paths = paths_from(self.fleet.policy.routes, name, with_fallbacks=with_fallbacks)
        usable = {path[-1] for path in paths if self._grant(path)}
        return [model for model in self.fleet.models_behind(name) if model.name in usable]

    def candidates(
        self, name: str, opening: Opening = str, *, own_only: bool = False
    ) -> list[Candidate]:
        """Return the model that is to answer under an allowed name, and then its fallbacks.

        With `own_only`, providers' models are left out unless there is no other.
        """
        policy = self.fleet.policy
        if name not in policy.routes:
            grant = self._grant((name,))
            return [Candidate(name, grant)] if grant else []
        grants: dict[Path, Grant] = {}

        def may_use(path: Path) -> bool:
            grant = self._grant(path)
            if grant and not (own_only and path[-1] in policy.hosted):
                grants[path] = grant
            return path in grants

        # With the caller, so that a common greeting does not send everyone to one model.
        seed = hashlib.sha256(f"{self.caller.id} {opening()}".encode(errors="replace")).digest()
        paths = draw(policy.routes, name, seed, may_use)
        if not paths and own_only:
            return self.candidates(name, opening)
        return [Candidate(path[-1], grants[path]) for path in paths]

    def grants_in_use(self) -> list[Grant]:
        """Return the caller's first grant, and each further one that pays for some model."""
        grants = self.caller.grants
        paths = (path for name in self.fleet.all_names for path in self.fleet.paths_from(name))
        paying = {*grants[:1], *map(self._grant, paths)}
        return [grant for grant in grants if grant in paying]

    def check(self, name: str | None) -> str:
        """Return the name, or the only one if none is given. Refuse one that is not allowed."""
        name = self._only_name() if name is None else name
        policy = self.fleet.policy
        if not (name in self.fleet.names or name in policy.routes or name in policy.hosted):
            raise ModelNotFound(
                f"The model {quote(name)} is not served. {_served(self.names())}", param="model"
            )
        if self.allows(name):
            return name
        refusal = f"{self.caller.subject} may not use the model {name}."
        if self.caller.grant_for((name,)):
            refusal += " It runs at a provider, so only a key or team that names it may."
        raise Forbidden(refusal, param="model")

    def check_mixing(self, name: str, kind: Kind) -> None:
        """Refuse a route whose vectors would depend on which of its models answers."""
        if kind == "embedding" and name in self.fleet.policy.routes:
            traits = [model.traits for model in self.fleet.models_behind(name)]
            if fault := mixing_fault(
                name, (each._replace(kind=each.kind or kind) for each in traits)
            ):
                raise InvalidRequest(fault, param="model")

    def check_token_ids(self, name: str, pool: Pool) -> None:
        """Refuse token ids for a model, unless they mean the same to all that share its route."""
        for other in self.behind(name, with_fallbacks=False):
            if isinstance(other, Pool) and other.model.tokenizer is not pool.model.tokenizer:
                raise InvalidRequest(
                    f"The request has token ids, and {name} leads to {other.name} and "
                    f"{pool.name}, whose tokenizers differ. Ask for one of those by its name.",
                    param="model",
                )

    def _grant(self, path: Path) -> Grant | None:
        return self.caller.grant_for(path, is_hosted=path[-1] in self.fleet.policy.hosted)

    def _only_name(self) -> str:
        names = self.names()
        names = [
            name for name in names if name not in self.fleet.names or not self.fleet.fault(name)
        ] or names
        # A provider's model may be the only one just because the others are not read yet.
        if len(names) != 1 or names[0] in self.fleet.policy.hosted:
            raise InvalidRequest(f"model is required. {_served(names)}", param="model")
        return names[0]

    def names(self) -> list[str]:
        if not self.fleet.is_informed:
            raise Unavailable("The gateway has not reached its controller yet.")
        return sorted(filter(self.allows, self.fleet.all_names))


def check_operator(caller: Caller, action: str) -> None:
    """Refuse an ordinary caller. At a gateway without keys, everyone is an operator."""
    if not caller.is_operator:
        raise RouteForbidden(
            f"{action} is for operators: a key made with --admin, the gateway's only --api-key, "
            "or a member of a team with admin: true."
        )


def _served(names: list[str]) -> str:
    return f"Served: {', '.join(names) or 'none'}."
