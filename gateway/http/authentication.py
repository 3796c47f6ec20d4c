"""Finds the key that a request was sent with."""

from starlette.datastructures import Headers

from corral.errors import Unauthorized
from corral.gateway.accounts.keyring import Keyring
from corral.gateway.accounts.keys import Key

_OPEN_PATHS = ("/health", "/ready")


def authenticate(keyring: Keyring, path: str, headers: Headers) -> Key | None:
    """Return the request's key, or None if it needs none. Raise if it is missing or wrong."""
    if not keyring.is_locked or path in _OPEN_PATHS:
        return None
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    if key := next(filter(None, map(keyring.find, given)), None):
        return key
    raise Unauthorized(
        "The API key is not valid."
        if any(given)
        else "An API key is needed, as Authorization: Bearer KEY."
    )
