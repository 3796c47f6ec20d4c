"""Finds the key that a request was sent with."""

from starlette.datastructures import Headers

from corral.errors import RouteForbidden, Unauthorized
from corral.gateway.accounts.expiry import format_time
from corral.gateway.accounts.keyring import Keyring
from corral.gateway.accounts.keys import Key

_OPEN_PATHS = ("/health", "/ready")
_MONITOR_PATHS = ("/metrics", "/status")


def authenticate(keyring: Keyring, path: str, headers: Headers) -> Key | None:
    """Return the request's key, or None if it needs none. Raise if it may not use the path."""
    if not keyring.is_locked or path in _OPEN_PATHS:
        return None
    key = _valid_key(keyring, headers)
    if key.monitor and path not in _MONITOR_PATHS:
        raise RouteForbidden(
            f"This is a monitor key, which reads only {' and '.join(_MONITOR_PATHS)}. "
            "Use a key that was made without --monitor."
        )
    return key


def _valid_key(keyring: Keyring, headers: Headers) -> Key:
    """Return the first valid key in the headers. Raise if it is missing, wrong or expired."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    known = list(filter(None, map(keyring.find, given)))
    if key := next((key for key in known if not key.is_expired), None):
        return key
    if known and (expires := known[0].expires):
        raise Unauthorized(f"The API key expired at {format_time(expires)}. Ask for a new one.")
    raise Unauthorized(
        "The API key is not valid."
        if any(given)
        else "An API key is needed, as Authorization: Bearer KEY."
    )
