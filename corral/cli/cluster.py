"""`corral up`, `scale` and `down`: a fleet on Ray."""

import importlib.util
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from corral.errors import SetupError
from corral.secret_values import CLIENT_KEY_VARIABLE
from corral.settings import NO_KEYS_REMEDY

if TYPE_CHECKING:
    from corral.deploy.sections import ClusterFile

log = logging.getLogger(__name__)

Address = Annotated[
    str | None,
    typer.Option(help="A Ray cluster's address. Default: RAY_ADDRESS, or a Ray on this machine."),
]
WaitForNodes = Annotated[
    bool,
    typer.Option(
        "--wait-for-nodes", help="The cluster adds nodes by itself, so wait for what it lacks."
    ),
]


def up(
    file: Annotated[Path, typer.Argument(help="The cluster file.")],
    address: Address = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the config for `serve deploy`, and exit.")
    ] = False,
    wait_for_nodes: WaitForNodes = False,
    allow_downtime: Annotated[
        bool,
        typer.Option(
            "--allow-downtime", help="Stop old replicas first, if new ones do not fit beside them."
        ),
    ] = False,
) -> None:
    """Deploy a fleet on Ray, or change it, and return when its models answer."""
    import yaml

    from corral.deploy.cluster_file import read_cluster_file
    from corral.deploy.serve_config import PREFIX, applications, serve_config

    cluster = read_cluster_file(file)
    if cluster.max_memory or cluster.controller.model_fields_set & {"host", "port"}:
        log.warning("Only `corral serve` uses max_memory, controller.host and controller.port")
    if cluster.standby and "standby" in cluster.model_fields_set:
        log.warning("Only `corral serve` uses standby. On Ray, every worker starts cold")
    if os.environ.get("CORRAL_DATABASE") and not cluster.database:
        cluster.database = "env:CORRAL_DATABASE"
    if cluster.gateway.replicas > 1 and (cluster.database or "").startswith("sqlite:"):
        log.warning(
            "Gateways on different machines cannot share a SQLite file, so each would find only "
            "its own files, batches and usage. Name a PostgreSQL in database."
        )
    _check_guarded(cluster)
    apps = applications(cluster)
    if dry_run:
        print(yaml.safe_dump(serve_config(apps), sort_keys=False), end="")
        return
    started_here = connect(address, may_start=True)
    from corral.deploy import local_ray, rollout

    try:
        status = rollout.roll_out(
            apps, rollout.RolloutOptions(wait_for_nodes, allow_downtime), _print_progress
        )
    except SetupError:
        if started_here and not rollout.deployed():
            local_ray.stop()
        raise
    names = rollout.available(status)
    print(f"\nCorral is ready at {status['url']}/v1 with {', '.join(names)}")
    if page := rollout.report(f"{PREFIX}ui"):
        print(f"In a browser: {page['url']}/")


def _check_guarded(cluster: "ClusterFile") -> None:
    """Refuse now what the gateway would refuse only after its predecessor has been stopped."""
    gateway = cluster.gateway
    if gateway.keys or gateway.api_key or gateway.no_auth or os.environ.get(CLIENT_KEY_VARIABLE):
        return
    for name in ("gateway", "ui"):
        host = getattr(getattr(cluster, name), "host", None) or "localhost"
        if not (host in ("localhost", "::1") or host.startswith("127.")):
            raise SetupError(
                f"{name}.host {host} would let anyone on the network in. {NO_KEYS_REMEDY}"
            )


def scale(
    name: Annotated[str, typer.Argument(help="A model's name.")],
    replicas: Annotated[int, typer.Argument(min=1)],
    address: Address = None,
    wait_for_nodes: WaitForNodes = False,
) -> None:
    """Give a model this many replicas, until the next `corral up`."""
    connect(address)
    from corral.deploy import rollout
    from corral.deploy.serve_config import model_of

    apps = rollout.deployed()
    models = {}
    for app in apps:
        if model := model_of(app):
            models[model] = app
    if name not in models:
        raise SetupError(f"No model {name} is deployed. Deployed: {', '.join(models) or 'none'}.")
    (deployment,) = models[name]["deployments"]
    deployment.pop("autoscaling_config", None)
    deployment["num_replicas"] = replicas
    rollout.roll_out(
        apps, rollout.RolloutOptions(wait_for_nodes), _print_progress, keep_secrets=True
    )
    print(f"{name} has {replicas} replica{'s' if replicas > 1 else ''}.")


def down(address: Address = None) -> None:
    """Drain and remove the fleet, and stop the local Ray if `corral up` started it."""
    from corral.deploy import local_ray

    given = _resolve(address)
    is_local = given in (None, local_ray.running_address())
    try:
        if given:
            connect(address)
            from corral.deploy import rollout

            rollout.take_down()
    finally:
        if is_local:
            local_ray.stop()
    print("Corral is down.")


def connect(address: str | None, *, may_start: bool = False) -> bool:
    """Connect to Ray, and return whether a local one had to be started."""
    from corral.deploy import local_ray

    if not importlib.util.find_spec("ray"):
        raise SetupError.missing_extra("Deploying", "ray")
    address = _resolve(address)
    started = False
    if not address:
        if not may_start:
            raise SetupError(
                "No Ray that `corral up` started is running. For another, pass --address."
            )
        _print_progress("Starting Ray on this machine")
        address, started = local_ray.start(), True
    os.environ.update(local_ray.client_environment(address))
    from corral.deploy import rollout

    rollout.connect(address)
    return started


def _resolve(address: str | None) -> str | None:
    """Return the given address, else RAY_ADDRESS. For none or `auto`, prefer the local Ray."""
    from corral.deploy.local_ray import running_address

    given = address or os.environ.get("RAY_ADDRESS") or None
    return (running_address() or given) if given in (None, "auto") else given


def _print_progress(line: str) -> None:
    print(line, flush=True)
