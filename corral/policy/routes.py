"""Routes: names that stand for other names. This is their graph, with no word on workers."""

import functools
import graphlib
import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from corral.policy.fields import Section, Text, Texts

Path = tuple[str, ...]
"""The name that was asked for, the routes that it leads through, and a model."""


def _weighted(value: Any) -> Any:
    return {value: 1} if isinstance(value, str) else value


def _in_use(weights: dict[str, float]) -> dict[str, float]:
    if not any(weights.values()):
        raise ValueError("needs a model with a weight above 0")
    return weights


class Route(Section):
    """A name for one model, or for several with weights, and the models to try after that."""

    to: Annotated[
        dict[Text, Annotated[float, Field(ge=0)]],
        BeforeValidator(_weighted),
        AfterValidator(_in_use),
    ]
    fallback: Texts = []

    @functools.cached_property
    def members(self) -> list[str]:
        """The names that get a share of its requests."""
        return [name for name, weight in self.to.items() if weight]


Routes = Mapping[str, Route]


class Traits(NamedTuple):
    """What decides whether two models can stand in for each other."""

    name: str
    kind: str | None
    """None for a provider's model that does not say."""
    fingerprint: str


def check_routes(routes: Routes, models: Collection[str]) -> None:
    """Raise `ValueError` for a route that has a model's name, leads nowhere, or is in a cycle."""
    for name, route in routes.items():
        if name in models:
            raise ValueError(f"has both a route and a model named {name}")
        for target in (*route.to, *route.fallback):
            if target not in models and target not in routes:
                raise ValueError(f"has a route from {name} to {target}, which it does not list")
    graph = {name: [*route.to, *route.fallback] for name, route in routes.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        cycle = " to ".join(reversed(error.args[1]))
        raise ValueError(f"has routes in a cycle, from {cycle}") from None


def paths_from(routes: Routes, name: str, *, with_fallbacks: bool = True) -> list[Path]:
    """Return one way from a name to each model that may answer for it."""
    found: list[Path] = []
    seen = {name}
    unvisited: list[Path] = [(name,)]
    for path in unvisited:
        route = routes.get(path[-1])
        if not route:
            found.append(path)
            continue
        for target in (*route.members, *(route.fallback if with_fallbacks else ())):
            if target not in seen:
                seen.add(target)
                unvisited.append((*path, target))
    return found


def draw(routes: Routes, name: str, seed: bytes, may_use: Callable[[Path], bool]) -> list[Path]:
    """Return the ways to the model that is to answer, and then to its fallbacks in order.

    The same seed gives the same model. When weights change, seeds move only from a member whose
    share has shrunk to one whose share has grown.
    """
    return _follow(routes, (name,), seed, may_use, seen=set())


def _follow(
    routes: Routes, path: Path, seed: bytes, may_use: Callable[[Path], bool], seen: set[str]
) -> list[Path]:
    name = path[-1]
    route = routes.get(name)
    if name in seen or not (route or may_use(path)):
        return []
    seen.add(name)
    if not route:
        return [path]
    found: list[Path] = []
    for member in _by_lot(name, route, seed):
        found = _follow(routes, (*path, member), seed, may_use, seen)
        if found:
            break
    for fallback in route.fallback:
        found += _follow(routes, (*path, fallback), seed, may_use, seen)
    return found


def _by_lot(name: str, route: Route, seed: bytes) -> list[str]:
    """Order a route's members by weighted rendezvous hashing."""
    return sorted(route.members, key=lambda each: _waiting_time(seed, name, each) / route.to[each])


def _waiting_time(seed: bytes, route: str, member: str) -> float:
    """Return a number that is exponentially distributed over the seeds."""
    digest = hashlib.sha256(seed + f"{route} {member}".encode()).digest()[:6]
    return -math.log((int.from_bytes(digest) + 1) / 2**48)


def mixing_fault(route: str, models: Iterable[Traits]) -> str | None:
    """Return why these models cannot be behind one route, or None if they can."""
    models = list(models)
    known = next((model for model in models if model.kind), None)
    if not known:
        return None
    for model in models:
        if model.kind not in (None, known.kind):
            return f"The route {route} mixes {known.name} and {model.name}, of different kinds."
        if known.kind == "embedding" and model.fingerprint != known.fingerprint:
            return (
                f"The route {route} mixes the embedders {known.name} and {model.name}, whose "
                "vectors differ."
            )
    return None
