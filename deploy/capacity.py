"""Checks whether a cluster's nodes can hold the replicas at all. Ray itself places them."""

from corral.deploy.scaling import must_fit
from corral.deploy.serve_config import App, label_of, replicas_of

Resources = dict[str, float]


def shortfall(apps: list[App], nodes: list[Resources], extra: App | None = None) -> str | None:
    """Return a sentence on what the nodes lack, or None if all the replicas fit.

    With `extra`, one more replica of that part must fit, and no model on demand is loaded.
    """
    sets = list(must_fit(apps, replicas_of))
    if extra:
        sets = [[*sets[0], (extra, replicas_of(extra))]]
    return next(filter(None, (_shortfall(wanted, nodes) for wanted in sets)), None)


def _shortfall(wanted: list[tuple[App, int]], nodes: list[Resources]) -> str | None:
    # Each node has one `place` for each part, which models a limit of one replica on a node.
    free = [node | {f"place:{app['name']}": 1.0 for app, _ in wanted} for node in nodes]
    for app, number in sorted(wanted, key=lambda entry: _scarcity(_needs(entry[0])), reverse=True):
        needs = _needs(app)
        fitting = [
            node
            for node in free
            if all(node.get(key, 0) + 1e-6 >= amount for key, amount in needs.items())
        ]
        if not fitting:
            asked = {key: amount for key, amount in needs.items() if not key.startswith("place:")}
            if not asked:
                return (
                    f"{label_of(app)} wants {replicas_of(app)} replicas, one on each node, "
                    f"and there are {len(nodes)} nodes."
                )
            return (
                f"replica {number + 1} of {label_of(app)} needs {_describe(asked)} on one node. "
                "The most that any node has left is "
                f"{_describe({key: max(n.get(key, 0) for n in free) for key in asked})}."
            )
        node = min(fitting, key=_scarcity)
        for key, amount in needs.items():
            node[key] -= amount
    return None


def _needs(app: App) -> Resources:
    """Return the resources that one replica needs."""
    (deployment,) = app["deployments"]
    options = deployment["ray_actor_options"]
    needs = {"CPU": options.get("num_cpus", 0), "GPU": options.get("num_gpus", 0)}
    if kind := options.get("accelerator_type"):
        needs[f"accelerator_type:{kind}"] = 0.001
    if deployment.get("max_replicas_per_node"):
        needs[f"place:{app['name']}"] = 1
    return {key: amount for key, amount in needs.items() if amount}


def _scarcity(resources: Resources) -> tuple[float, float]:
    return resources.get("GPU", 0), resources.get("CPU", 0)


def _describe(resources: Resources) -> str:
    return " and ".join(
        f"{'a' if amount else 'no'} GPU of type {key.partition(':')[2]}"
        if ":" in key
        else f"{amount:g} {key}"
        for key, amount in resources.items()
    )
