"""Turns a cluster file into Ray Serve's config. Each part is an application, to update alone."""

import hashlib
import json
import re
from typing import Any

from corral.deploy.sections import Autoscaling, ClusterFile, ModelSection, UiSection
from corral.settings import NO_DATABASE, REMOTE_KEY_VARIABLE, WorkerSettings, as_flags

PREFIX = "corral-"
CONTROLLER, GATEWAY = f"{PREFIX}controller", f"{PREFIX}gateway"
App = dict[str, Any]

_ON_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


def serve_config(applications: list[App]) -> dict[str, Any]:
    return {"proxy_location": "Disabled", "applications": applications}


def applications(cluster: ClusterFile) -> list[App]:
    """Return the Serve applications of the controller, the gateway, the UI and each model."""
    gateway, redis = cluster.gateway, {"CORRAL_REDIS": cluster.redis} if cluster.redis else {}
    gateway_env = redis | ({"CORRAL_API_KEY": gateway.api_key} if gateway.api_key else {})
    # Several gateways store only what they share: a client would find the rest only by chance.
    database = cluster.database or (NO_DATABASE if gateway.replicas > 1 else None)
    gateway_env |= {"CORRAL_DATABASE": database} if database else {}
    gateway_env |= {each.removeprefix("env:"): each for each in cluster.policy.secrets}
    shares_nothing = gateway.replicas > 1 and not cluster.redis and database == NO_DATABASE
    unshared = {"store_bytes": 0} if shares_nothing else {}
    apps = [
        _app(
            "controller",
            {"role": "controller", "env": redis},
            _placement(cluster.controller.replicas) | {"user_config": _declarations(cluster)},
        ),
        _app(
            "gateway",
            {
                "role": "gateway",
                "port": gateway.port,
                "flags": list(as_flags(cluster.gateway_flags() | unshared)),
                "env": gateway_env,
            },
            _placement(gateway.replicas),
            gateway.drain_seconds,
        ),
    ]
    if cluster.ui:
        ui = UiSection() if cluster.ui is True else cluster.ui
        access = {"no_auth": bool(gateway.no_auth), "allowed_host": gateway.allowed_host or []}
        flags = list(as_flags({"host": ui.host, **access}))
        apps.append(_app("ui", {"role": "ui", "port": ui.port, "flags": flags}, _placement(1)))
    return [*apps, *map(_model_app, cluster.local_models)]


def model_of(app: App) -> str | None:
    """Return the name of the model that an app serves, or None if it serves none."""
    return app["args"].get("name") if app["name"].startswith(PREFIX) else None


def label_of(app: App) -> str:
    """Return what messages call an app: its model's name, or its role."""
    return model_of(app) or str(app["name"]).removeprefix(PREFIX)


def replicas_of(app: App) -> int:
    """Return the fewest replicas that an app must have."""
    (deployment,) = app["deployments"]
    return int(deployment.get("num_replicas") or deployment["autoscaling_config"]["min_replicas"])


def _declarations(cluster: ClusterFile) -> dict[str, Any]:
    """Return what the controller's replica is told of the file. It changes without a restart.

    Only models with adapters or on demand are declared, since that needs their files on its node.
    """
    return {
        "names": [name for model in cluster.local_models for name in model.all_names],
        "policy": cluster.policy.model_dump_json(exclude_defaults=True),
        "declared": [
            {
                "app": PREFIX + _app_name(model),
                "name": model.name[0],
                "on_demand": not model.scaling.min,
                "arguments": [*as_flags({"lora": model.lora_pairs}), *_worker_arguments(model)],
            }
            for model in cluster.local_models
            if model.lora or not model.scaling.min
        ],
    }


def _worker_arguments(model: ModelSection) -> list[str]:
    flags = model.worker_flags(auto_may_be_vllm=bool(model.gpus))
    if model.engine != "remote":
        flags.setdefault("threads", max(int(model.cpus), 1))
    return [*as_flags(flags | {"name": model.name}), "--", model.model]


def _app_name(model: ModelSection) -> str:
    # Serve's names may not hold slashes, and two models must not come to the same one.
    name = model.name[0]
    slug = re.sub(r"[^\w-]", "-", name)
    if slug != name:
        slug += "-" + hashlib.sha256(name.encode()).hexdigest()[:6]
    return f"model-{slug}"


def _model_app(model: ModelSection) -> App:
    resources: dict[str, Any] = {"num_cpus": model.cpus, "num_gpus": model.gpus}
    if model.accelerator_type:
        resources["accelerator_type"] = model.accelerator_type
    args = {"role": "worker", "name": model.name[0], "flags": _worker_arguments(model)}
    env = {"env": {REMOTE_KEY_VARIABLE: model.remote_key}} if model.remote_key else {}
    return _app(
        _app_name(model),
        args | env,
        {"ray_actor_options": resources, "max_surge_percent": 100, **_scaling(model.replicas)},
        model.drain_seconds,
    )


def _scaling(replicas: int | Autoscaling) -> dict[str, Any]:
    if isinstance(replicas, int):
        return {"num_replicas": replicas}
    # The policy times the last replica's idleness itself, so that a failed load can end at once.
    to_zero = {} if replicas.min else {"downscale_to_zero_delay_s": 0}
    return {
        "autoscaling_config": {
            "min_replicas": replicas.min,
            "max_replicas": replicas.max,
            "target_ongoing_requests": replicas.target_requests,
            "upscale_delay_s": replicas.upscale_seconds,
            "downscale_delay_s": replicas.downscale_seconds,
            **to_zero,
            "metrics_interval_s": 1,
            "look_back_period_s": 4,
            "policy": {"policy_function": "corral.deploy.replicas:by_sequences"},
        }
    }


def _placement(replicas: int) -> dict[str, Any]:
    """Return the placement of a controller, gateway or UI.

    A single replica stays on the head, whose address lasts. Several take a node each.
    """
    if replicas == 1:
        return {"num_replicas": 1, "ray_actor_options": _ON_HEAD}
    return {
        "num_replicas": replicas,
        "max_replicas_per_node": 1,
        "ray_actor_options": {"num_cpus": 0},
    }


def _app(
    name: str, args: dict[str, Any], deployment: dict[str, Any], drain: float | None = None
) -> App:
    timing = {
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": (WorkerSettings.drain_seconds if drain is None else drain)
        + 15,
        "health_check_period_s": 2,
    }
    return {
        "name": PREFIX + name,
        "route_prefix": None,
        "import_path": "corral.deploy.replicas:build",
        "args": args,
        "deployments": [{"name": "Replica", **timing, **json.loads(json.dumps(deployment))}],
    }
