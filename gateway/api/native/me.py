"""Tells a caller who they are to the gateway."""

from dataclasses import asdict
from typing import Any

from typing_extensions import TypedDict

from corral.gateway.http.routing import Context, new_router

router = new_router("Fleet")


class Me(TypedDict):
    key: str | None
    """The name of the caller's key, or null at a gateway without keys."""
    admin: bool
    models: list[str] | None
    """The models that the key is limited to, or null if it may use all."""
    requests: str | None
    """The key's quota of requests, such as `60/minute`."""
    tokens: str | None
    request_limits: dict[str, Any]
    """The limits on a request, under the names of their flags."""


@router.get("/me")
async def me(context: Context) -> Me:
    """Describe the caller's key, and the limits on its requests."""
    key, settings = context.key, context.services.settings
    limits = asdict(settings.limits)
    limits["max_buffered_bytes"] = settings.max_buffered_bytes
    limits["body_timeout"] = settings.body_timeout
    return Me(
        key=key.name if key else None,
        admin=bool(key and key.admin),
        models=key.models if key else None,
        requests=key.requests if key else None,
        tokens=key.tokens if key else None,
        request_limits=limits,
    )
