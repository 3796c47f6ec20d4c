"""Finds the key that a request was sent with, and checks that it may be used."""

from starlette.datastructures import Headers

from corral.errors import RouteForbidden, Unauthorized
from corral.gateway.accounts.keyring import Keyring
from corral.gateway.accounts.keys import Key, format_time

_OPEN_PATHS = ("/health", "/ready")
_MONITOR_PATHS = ("/metrics", "/status")


async def authenticate(keyring: Keyring, path: str, headers: Headers) -> Key | None:
    """Return the request's key, expired or not, or None if it needs none."""
    if not keyring.is_locked or path in _OPEN_PATHS:
        return None
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    if not any(given):
        raise Unauthorized("An API key is needed, as Authorization: Bearer KEY.")
    known = await keyring.find([secret for secret in given if secret])
    if not known:
        raise Unauthorized("The API key is not valid.")
    return next((key for key in known if not key.is_expired), known[0])


def authorize(key: Key, path: str) -> None:
    """Refuse a key that has expired, or whose role does not include the path."""
    if key.expires and key.is_expired:
        raise Unauthorized(f"The API key expired at {format_time(key.expires)}. Ask for a new one.")
    if key.monitor and path not in _MONITOR_PATHS:
        raise RouteForbidden(
            f"This is a monitor key, which reads only {' and '.join(_MONITOR_PATHS)}. "
            "Use a key that was made without --monitor."
        )
