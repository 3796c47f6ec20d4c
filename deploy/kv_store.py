"""Shares replicas' addresses and secrets through Ray's own key-value store.

Secrets go this way so that they appear in no config, which Ray's dashboard shows.
"""

import hmac
import json
import os
import secrets
from typing import Any

from ray.experimental import internal_kv as kv

from corral.errors import SetupError
from corral.protocol.cluster_token import TOKEN_VARIABLE
from corral.secret_values import CLIENT_KEY_VARIABLE, SECRET
from corral.settings import REMOTE_KEY_VARIABLE

_NAMESPACE = b"corral-v1"
# Variables that a role gets if they are set, even if the cluster file does not name them.
_IMPLICIT_SECRETS = {
    "controller": ["HF_TOKEN"],
    "worker": ["HF_TOKEN"],
    "gateway": [CLIENT_KEY_VARIABLE, "PGPASSWORD"],
}
_TRACING_VARIABLES = [
    *(
        f"OTEL_EXPORTER_OTLP_{signal}{name}"
        for signal in ("", "TRACES_")
        for name in ("ENDPOINT", "HEADERS", "PROTOCOL")
    ),
    *(f"OTEL_TRACES_{name}" for name in ("EXPORTER", "SAMPLER", "SAMPLER_ARG")),
    "OTEL_RESOURCE_ATTRIBUTES",
    "OTEL_SDK_DISABLED",
]


def put(key: str, value: str, *, overwrite: bool = True) -> None:
    kv._internal_kv_put(key, value, overwrite=overwrite, namespace=_NAMESPACE)


def read(key: str) -> str | None:
    value = kv._internal_kv_get(key, namespace=_NAMESPACE)
    return value.decode() if value else None


def clear() -> None:
    kv._internal_kv_del("", del_by_prefix=True, namespace=_NAMESPACE)


def share_secrets(parts: list[dict[str, Any]]) -> list[str]:
    """Store this shell's secrets, and return the names of those that keep an earlier value.

    Each part's arguments get a stamp that changes when its secrets do, so that Serve restarts it.
    """
    kept = []
    for name in dict.fromkeys(name for args in parts for name in _secrets_of(args)):
        if name in os.environ and (os.environ[name] or name != TOKEN_VARIABLE):
            put(f"secret/{name}", os.environ[name])
        elif name != TOKEN_VARIABLE and read(f"secret/{name}"):
            kept.append(name)
    for args in parts:
        values = json.dumps(environment(args), sort_keys=True).encode()
        args["secrets"] = hmac.new(_get_or_create("salt").encode(), values, "sha256").hexdigest()[
            :12
        ]
    return kept


def stored_secrets() -> dict[str, str]:
    """Return all the stored secrets, for `restore_secrets`."""
    keys = (key.decode() for key in kv._internal_kv_list("secret/", namespace=_NAMESPACE))
    return {key: read(key) or "" for key in keys}


def restore_secrets(earlier: dict[str, str]) -> None:
    """Put the secrets back as they were, unless there were none before."""
    for key in stored_secrets() if earlier else ():
        put(key, earlier.get(key, ""))


def environment(args: dict[str, Any]) -> dict[str, str]:
    """Return a part's environment variables. What `corral up` stored overrides the node's own."""
    found = {
        name: value
        for name in _secrets_of(args)
        if (value := read(f"secret/{name}") or os.environ.get(name))
    }
    found.setdefault(
        TOKEN_VARIABLE, _get_or_create(f"secret/{TOKEN_VARIABLE}", os.environ.get(TOKEN_VARIABLE))
    )
    for variable, value in args.get("env", {}).items():
        if (secret := SECRET.fullmatch(value)) and secret[1] not in found:
            raise SetupError(
                f"The cluster file refers to the variable {secret[1]}, which is not set."
            )
        found[variable] = found[secret[1]] if secret else value
    return found


def _secrets_of(args: dict[str, Any]) -> list[str]:
    named = [
        secret[1] for value in args.get("env", {}).values() if (secret := SECRET.fullmatch(value))
    ]
    if any(flag.startswith("--remote-url=") for flag in args.get("flags", ())):
        named.append(REMOTE_KEY_VARIABLE)
    if args["role"] in ("gateway", "worker"):
        named += _TRACING_VARIABLES
    return [TOKEN_VARIABLE, *_IMPLICIT_SECRETS.get(args["role"], ()), *named]


def _get_or_create(key: str, value: str | None = None) -> str:
    """Return a key's value. If it has none, first store `value` or a random one."""
    put(key, value or secrets.token_urlsafe(32), overwrite=False)
    return read(key) or ""
