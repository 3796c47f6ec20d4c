"""Reads the file that describes a fleet, and checks all of it before anything is started."""

import difflib
import logging
from pathlib import Path

from pydantic import BaseModel

from corral import vllm_flags
from corral.deploy.sections import (
    Autoscaling,
    ClusterFile,
    ControllerSection,
    GatewaySection,
    ModelSection,
    UiSection,
)
from corral.errors import CorralError, SetupError
from corral.model.gguf.names import is_gguf_file, split_tag
from corral.model.named_templates import FORMATS
from corral.policy.models import Price, Provider
from corral.policy.people import Oidc, Quotas, SignIn, Team
from corral.policy.routes import Route
from corral.records.decoding import decode
from corral.strict_yaml import YamlDocument, key_of
from corral.validation import Fault, Location

log = logging.getLogger(__name__)

_SECRET_KEYS = ("api_key", "remote_key", "redis", "database", "client_secret")
_NAMED_SECTIONS: dict[object, type[BaseModel]] = {"teams": Team, "routes": Route}


def read_cluster_file(path: Path) -> ClusterFile:
    """Read and check a cluster file. An error names the line that is wrong."""
    try:
        text = decode(path.read_bytes())
        # To refuse a team whose last member was removed would leave them their access.
        document = YamlDocument(text, free_form=["engine_args"], may_be_empty=["members"])
        cluster = document.validate(ClusterFile, advice=_advice, is_secret=_is_secret)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    except CorralError as error:
        raise SetupError(f"{path}, {error}") from None
    _resolve_paths(cluster, path.parent)
    _warn_of_unknown_models(cluster)
    return cluster


def _warn_of_unknown_models(cluster: ClusterFile) -> None:
    """It is no error, because a worker that is started by hand may bring such a model."""
    names = {name for model in cluster.models for name in model.all_names}
    for team_name, team in cluster.teams.items():
        for name in sorted(set(team.models or ()) - {*names, *cluster.routes, "*"}):
            log.warning("The team %s has the model %s, which is not in the file", team_name, name)


def _is_secret(fault: Fault) -> bool:
    """Return whether a wrong value may hold a secret, perhaps behind a key that lost its space."""
    value = str(fault.value)
    return (
        key_of(fault.location) in _SECRET_KEYS
        or "provider" in fault.location
        or "://" in value
        or any(key in value for key in _SECRET_KEYS)
    )


def _advice(fault: Fault) -> str:
    key = key_of(fault.location)
    if fault.kind == "unknown":
        return _instead_of(key, list(_section_at(fault.location[:-1]).model_fields))
    if (key, fault.value) == ("replicas", "0"):
        return "To load on demand, write {min: 0, max: 1}."
    if key == "members" and isinstance(fault.value, dict):
        return 'Write a group as "group:NAME", with no space.'
    return ""


def _section_at(location: Location) -> type[BaseModel]:
    if len(location) == 2 and location[0] in _NAMED_SECTIONS:  # The key is the user's own name.
        return _NAMED_SECTIONS[location[0]]
    return _SECTIONS.get(key_of(location), ClusterFile)


def _instead_of(key: str, known: list[str]) -> str:
    """Return what to write instead of an unknown key, which may be one of vLLM's flags."""
    key = key.lower().lstrip("-").replace("-", "_")
    if key in vllm_flags.ENGINE_ARGS:
        return f"Write it in a model's engine_args, as engine_args: {{{key}: VALUE}}."
    if key in vllm_flags.OTHERWISE:
        return vllm_flags.OTHERWISE[key]
    key = vllm_flags.RENAMED.get(key, key)
    homes = [name for name, section in _SECTIONS.items() if key in section.model_fields]
    if homes and key not in known:
        return f"Did you mean {key} under {homes[0]}?"
    similar = difflib.get_close_matches(key, known, n=1)
    return f"Did you mean {similar[0]}?" if similar else f"Known here: {', '.join(known)}."


_SECTIONS: dict[str, type[BaseModel]] = {
    "models": ModelSection,
    "replicas": Autoscaling,
    "gateway": GatewaySection,
    "controller": ControllerSection,
    "ui": UiSection,
    "price": Price,
    "provider": Provider,
    "sign_in": SignIn,
    "oidc": Oidc,
    "each": Quotas,
}


def _resolve_paths(cluster: ClusterFile, folder: Path) -> None:
    """Make paths that are relative to the file absolute. Replicas open them on their own nodes."""

    def resolved(value: str) -> str:
        try:
            return str((folder / Path(value).expanduser()).absolute())
        except RuntimeError:
            raise SetupError(
                f"The path {value} names no user's home. Write ~/ for yours."
            ) from None

    def resolved_if_folder(source: str) -> str:
        is_folder = source.startswith((".", "~")) or (folder / source).is_dir()
        return resolved(source) if is_folder else source

    for name in {"keys", "tls_cert", "tls_key"} & cluster.gateway.model_fields_set:
        setattr(cluster.gateway, name, resolved(getattr(cluster.gateway, name)))
    if cluster.database and cluster.database.startswith(sqlite := "sqlite:///"):
        cluster.database = sqlite + resolved(cluster.database.removeprefix(sqlite))
    for model in cluster.local_models:
        if model.chat_template and model.chat_template not in FORMATS:
            model.chat_template = resolved(model.chat_template)
        is_file = not split_tag(model.model)[1] and is_gguf_file(str(folder / model.model))
        model.model = resolved(model.model) if is_file else resolved_if_folder(model.model)
        for name, source in model.lora.items():
            model.lora[name] = resolved_if_folder(source)
