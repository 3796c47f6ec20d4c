"""Deploys a set of applications on Ray Serve, and watches until they answer."""

import contextlib
import copy
import logging
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

from corral.client.gateway import takes_requests
from corral.deploy import kv_store
from corral.deploy.capacity import shortfall
from corral.deploy.serve_config import (
    CONTROLLER,
    GATEWAY,
    PREFIX,
    App,
    label_of,
    model_of,
    serve_config,
)
from corral.errors import SetupError, first_line
from corral.policy import Policy
from corral.policy.routes import Traits

_WAIT_SECONDS = 30
"""How long a replica may wait for a node that has room."""
_ANSI = re.compile(r"\x1b\[[\d;]*m")


@dataclass(frozen=True)
class RolloutOptions:
    """What a rollout may do when the cluster has no room."""

    wait_for_nodes: bool = False
    allow_downtime: bool = False


def connect(address: str) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")
    try:
        ray.init(address, namespace="corral", logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        raise SetupError(
            f"Cannot reach Ray at {address}: {first_line(error)} Run this on one of its nodes."
        ) from error
    logging.getLogger("ray.serve").setLevel(logging.ERROR)


def deployed() -> list[App]:
    """Return Corral's parts, as they were last given to Serve."""
    return [app for app in _configs() if app["name"].startswith(PREFIX)]


def roll_out(
    apps: list[App],
    options: RolloutOptions,
    progress: Callable[[str], None],
    *,
    keep_secrets: bool = False,
) -> dict[str, Any]:
    """Deploy the apps, and return the gateway's report once every model takes requests.

    If a part fails, all go back to what they were. On a first deployment, the others stay.
    """
    before = {app["name"]: app for app in deployed()}
    removed = [app for name, app in before.items() if all(new["name"] != name for new in apps)]
    _check_capacity(apps, before, options)
    old_secrets = kv_store.stored_secrets()
    if not keep_secrets:
        for name in kv_store.share_secrets([app["args"] for app in apps]):
            progress(
                f"{name} is not set here, so its earlier value stays. Set it empty to remove it."
            )
        _stamp_declarations(apps)
    # A renamed model goes on serving until its successor does, if there is room for both.
    lingering = [] if shortfall([*apps, *removed], _nodes()) else removed
    failures = _watch(apps, _apply([*apps, *lingering]), options, progress)
    if _declarations(apps).get("declared") and (errors := (report(CONTROLLER) or {}).get("errors")):
        failures["declarations"] = "\n".join(errors)
    if not failures and (mixing := _mixing_faults(apps)):
        failures["routes"] = "\n".join(mixing)
    if failures:
        kv_store.restore_secrets(old_secrets)
        _apply(
            list(before.values())
            if before
            else [app for app in apps if app["name"] not in failures]
        )
        outcome = "\nThe fleet stays as it was." if before else ""
        raise SetupError("\n".join(failures.values()) + outcome)
    for app in removed:
        progress(f"{label_of(app)}: removing")
    if lingering:
        _watch(apps, _apply(apps), options, progress)
    names = {*filter(None, map(model_of, apps)), *_declarations(apps).get("names", ())}
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        if (status := report()) and names <= set(available(status)):
            return status
        time.sleep(0.3)
    raise SetupError(
        "The replicas run, but the gateway has no link to the workers. Check the nodes' firewalls."
    )


def available(status: dict[str, Any]) -> list[str]:
    """Return the names in a gateway's report that have a worker or load on demand."""
    return [model["id"] for model in status["models"] if takes_requests(model)]


def take_down() -> None:
    """Remove Corral's parts, wait until they are gone, and clear the key-value store."""
    if _details():
        drains = (app["deployments"][0]["graceful_shutdown_timeout_s"] for app in deployed())
        deadline = max(drains, default=0) + _WAIT_SECONDS + _apply([])
        while left := [name for name in _details() if name.startswith(PREFIX)]:
            if time.monotonic() > deadline:
                raise SetupError(
                    f"Ray Serve has not removed {', '.join(left)}. See `serve status`."
                )
            time.sleep(0.3)
    kv_store.clear()


def report(part: str = GATEWAY) -> dict[str, Any] | None:
    """Return a replica's `Replica.report`, or None if the part is absent or does not answer."""
    if part in _details():
        with contextlib.suppress(TimeoutError):
            status: dict[str, Any] | None = (
                serve.get_app_handle(part).report.remote().result(timeout_s=10)
            )
            return status
    return None


def replicas() -> list[dict[str, Any]]:
    """Return the part, id, node and state of each of Corral's replicas."""
    return [
        {
            "part": label_of(app["deployed_app_config"]),
            "id": replica["replica_id"],
            "node": replica.get("node_ip"),
            "state": _state(replica),
        }
        for name, app in _details().items()
        if name.startswith(PREFIX) and app.get("deployed_app_config")
        for deployment in app["deployments"].values()
        for replica in deployment["replicas"]
    ]


def _declarations(apps: list[App]) -> dict[str, Any]:
    (controller,) = (app["deployments"][0] for app in apps if app["name"] == CONTROLLER)
    return controller.get("user_config") or {}


def _mixing_faults(apps: list[App]) -> list[str]:
    """Return why routes mix models wrongly. Only the gateway knows what all of those are."""
    policy = Policy.model_validate_json(_declarations(apps).get("policy", "{}"))
    status = report() if policy.routes else None
    traits = {
        model["id"]: Traits(model["id"], model["kind"], model["system_fingerprint"])
        for model in (status["models"] if status else ())
        if model["kind"] != "unknown"
    }
    return list(policy.mixing_faults(traits).values())


def _stamp_declarations(apps: list[App]) -> None:
    """Have the controller's replica look at its models again, although their config is the same."""
    if (config := _declarations(apps)).get("declared"):
        config["applied"] = time.time()


def _check_capacity(apps: list[App], before: dict[str, App], options: RolloutOptions) -> None:
    if options.wait_for_nodes:
        return
    nodes = _nodes()
    if missing := shortfall(apps, nodes):
        raise SetupError(
            f"The cluster is too small: {missing} If it adds nodes by itself, "
            "pass --wait-for-nodes."
        )
    for app in apps:
        old = before.get(app["name"])
        if not (old and model_of(app) and _restarts(old, app)):
            continue
        if missing := shortfall(apps, nodes, extra=old):
            if not options.allow_downtime:
                raise SetupError(
                    f"There is no room to start the new {label_of(app)} beside the old: {missing} "
                    "Free some, or pass --allow-downtime to stop old replicas first."
                )
            app["deployments"][0]["max_surge_percent"] = 0


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _restarts(old: App, new: App) -> bool:
    """Return whether the flags or resources differ, so that replicas must be replaced."""
    options = [app["deployments"][0]["ray_actor_options"] for app in (old, new)]
    return bool(old["args"]["flags"] != new["args"]["flags"] or options[0] != options[1])


def _apply(apps: list[App]) -> float:
    """Give Serve these apps in place of Corral's current ones, and return the time."""
    if not _get_global_client(raise_if_no_controller_running=False):
        serve.start(proxy_location="Disabled")
    # Serve deletes what a config leaves out, and the cluster may run other people's applications.
    others = [app for app in _configs() if not app["name"].startswith(PREFIX)]
    config = ServeDeploySchema.model_validate(serve_config([*others, *copy.deepcopy(apps)]))
    _get_global_client().deploy_apps(config)  # type: ignore[union-attr]
    return time.monotonic()


def _watch(
    apps: list[App], since: float, options: RolloutOptions, progress: Callable[[str], None]
) -> dict[str, str]:
    """Report progress until every part runs or has failed, and return each failure's reason."""
    labels = {app["name"]: label_of(app) for app in apps}
    states, failures = dict[str, str](), dict[str, str]()
    while True:
        time.sleep(0.5)
        now, waiting = time.monotonic(), set()
        current = replicas()
        for replica in current:
            if states.get(replica["id"]) != replica["state"]:
                states[replica["id"]], since = replica["state"], now
                where = f" on {replica['node']}" if replica["node"] else ""
                progress(f"{replica['part']} {replica['id']}: {replica['state']}{where}")
            if replica["state"] == "waiting for a node":
                waiting.add(replica["part"])
        details = {name: app for name, app in _details().items() if name.startswith(PREFIX)}
        stuck = now - since > _WAIT_SECONDS and not options.wait_for_nodes
        for name in labels.keys() - failures.keys():
            if details[name]["status"] == "DEPLOY_FAILED":
                failures[name] = f"{labels[name]} failed. {_reason(details[name])}"
            elif (
                stuck and labels[name] in waiting and all(r["state"] != "draining" for r in current)
            ):
                free = {
                    key: amount
                    for key, amount in ray.available_resources().items()
                    if key in ("CPU", "GPU")
                }
                failures[name] = (
                    f"No node has room for {labels[name]}: other work holds its resources. Free: "
                    f"{free}."
                )
        settled = all(name in failures or details[name]["status"] == "RUNNING" for name in labels)
        if settled and all(app["status"] != "DELETING" for app in details.values()):
            return failures


def _state(replica: dict[str, Any]) -> str:
    if replica["state"] == "STARTING" and not replica.get("node_ip"):
        return "waiting for a node"
    return {"STOPPING": "draining"}.get(replica["state"], str(replica["state"].value).lower())


def _reason(app: dict[str, Any]) -> str:
    """Return the process's own error message, taken out of Ray's traceback."""
    text = _ANSI.sub(
        "", "\n".join([app["message"], *(d["message"] for d in app["deployments"].values())])
    )
    ours = re.findall(r"^(?:RuntimeError|corral\.errors\.\w+): (.*)", text, re.MULTILINE)
    return str(ours[-1]) if ours else text.strip()[-2000:]


def _configs() -> list[App]:
    live = (app for app in _details().values() if app["status"] != "DELETING")
    return [app["deployed_app_config"] for app in live if app.get("deployed_app_config")]


def _details() -> dict[str, Any]:
    # Serve's public API neither applies a config nor shows one, except through the dashboard.
    client = _get_global_client(raise_if_no_controller_running=False)
    applications: dict[str, Any] = client.get_serve_details()["applications"] if client else {}
    return applications
