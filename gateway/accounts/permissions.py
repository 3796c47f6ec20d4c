"""Decides which models a caller may see and use, and whether they are an operator."""

from dataclasses import dataclass

from corral.errors import (
    Forbidden,
    InvalidRequest,
    ModelNotFound,
    RouteForbidden,
    Unavailable,
    quote,
)
from corral.gateway.accounts.callers import Caller
from corral.gateway.fleet.fleet import Fleet
from corral.gateway.fleet.pool import Pool


@dataclass(frozen=True)
class AllowedModels:
    """The fleet's models as one caller sees them."""

    fleet: Fleet
    caller: Caller

    def allows(self, name: str) -> bool:
        return self.caller.grant_for(name) is not None

    def all(self) -> list[Pool]:
        return [pool for pool in self.fleet.pools() if self.allows(pool.name)]

    def find(self, name: str | None) -> Pool:
        """Return the pool of the named model, or with no name, of the only allowed one."""
        return self.fleet.pool(self.check(self._only_name() if name is None else name))

    def check(self, name: str) -> str:
        """Return the name, or refuse it if it is unknown or not allowed."""
        if name not in self.fleet.names:
            raise ModelNotFound(
                f"The model {quote(name)} is not served. {_served(self.names())}", param="model"
            )
        if not self.allows(name):
            raise Forbidden(f"{self.caller.subject} may not use the model {name}.", param="model")
        return name

    def _only_name(self) -> str:
        names = self.names()
        names = [name for name in names if not self.fleet.fault(name)] or names
        if len(names) != 1:
            raise InvalidRequest(f"model is required. {_served(names)}", param="model")
        return names[0]

    def names(self) -> list[str]:
        if not self.fleet.is_informed:
            raise Unavailable("The gateway has not reached its controller yet.")
        return sorted(filter(self.allows, self.fleet.names))


def check_operator(caller: Caller, action: str) -> None:
    """Refuse an ordinary caller. At a gateway without keys, everyone is an operator."""
    if not caller.is_operator:
        raise RouteForbidden(
            f"{action} is for operators: a key made with --admin, the gateway's only --api-key, "
            "or a member of a team with admin: true."
        )


def _served(names: list[str]) -> str:
    return f"Served: {', '.join(names) or 'none'}."
