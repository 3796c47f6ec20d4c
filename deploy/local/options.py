"""The settings of `corral serve` that are not a model's, from its flags and its cluster file."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from corral.deploy.sections import ClusterFile, UiSection
from corral.secret_values import CLIENT_KEY_VARIABLE, secret_value
from corral.settings import GatewaySettings, ServerSettings, flat_values, from_flat

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServeOptions:
    """Where `corral serve` listens, and its gateway's settings. They last until it stops."""

    gateway: GatewaySettings
    server: ServerSettings
    port: int = 8000
    controller_host: str = "127.0.0.1"
    controller_port: int = 0
    ui: bool | UiSection | None = None
    """None shows it if it is installed. A section gives it a port of its own."""

    @classmethod
    def combine(cls, flags: Mapping[str, Any], cluster: ClusterFile) -> "ServeOptions":
        """Take each setting from the flags that were given, or else from the file."""
        written = _values(cluster, flags)
        values = written | dict(flags)
        if "api_key" in written and values["api_key"] == [f"env:{CLIENT_KEY_VARIABLE}"]:
            values["api_key"] = written["api_key"]  # The variable is set for clients.
        if flags.get("no_ui"):
            values["ui"] = False
        return from_flat(cls, values)

    def differences(self, other: "ServeOptions") -> list[str]:
        """Return the names of the settings that differ."""
        ours, theirs = flat_values(self), flat_values(other)
        return sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))


def _values(cluster: ClusterFile, flags: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = cluster.gateway_flags() | {
        "port": cluster.gateway.port,
        "controller_host": cluster.controller.host,
        "controller_port": cluster.controller.port,
        "ui": cluster.ui if "ui" in cluster.model_fields_set else None,
    }
    if cluster.gateway.api_key:
        values["api_key"] = [cluster.gateway.api_key]
    if cluster.redis and "redis" not in flags:
        values["redis"] = secret_value(cluster.redis)
    if cluster.database and "database" not in flags:
        values["database"] = secret_value(cluster.database)
    return values


def check_secrets(cluster: ClusterFile) -> None:
    """Raise `SetupError` if a variable that the file's policy names is not set."""
    for reference in cluster.policy.secrets:
        secret_value(reference)


def warn_of_unused_keys(cluster: ClusterFile) -> None:
    """Log the keys of a cluster file that mean something only on Ray."""
    unused = {
        "gateway.replicas": cluster.gateway.replicas > 1,
        "controller.replicas": cluster.controller.replicas > 1,
        "accelerator_type": any(model.accelerator_type for model in cluster.models),
    }
    if keys := [key for key, is_set in unused.items() if is_set]:
        log.warning("Only `corral up` uses %s", ", ".join(keys))
