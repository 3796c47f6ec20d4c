"""Secrets that are written as `env:NAME`, so that neither a file nor `ps` shows them."""

import os
import re

from corral.errors import SetupError

SECRET = re.compile(r"env:([A-Za-z_]\w*)")

CLIENT_KEY_VARIABLE = "CORRAL_API_KEY"
"""Clients send its value, and a gateway that is given no other key asks for it."""


def check_reference(value: str) -> str:
    """Refuse a secret in a file that is written out, and not given as `env:NAME`."""
    if not SECRET.fullmatch(value):
        raise ValueError("is a secret, so name the variable that holds it, as env:NAME")
    return value


def secret_value(value: str) -> str:
    """Return the variable's value for an `env:NAME`, and any other value as it is."""
    reference = SECRET.fullmatch(value)
    if not reference:
        return value
    name = reference[1]
    if name not in os.environ:
        raise SetupError(f"The settings refer to the variable {name}, which is not set.")
    if not os.environ[name].strip():
        raise SetupError(f"The variable {name} is empty. Set it to the secret, or unset it.")
    return os.environ[name]
