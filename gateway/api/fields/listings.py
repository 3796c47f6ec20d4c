"""Describes a name to its caller, whether it is a pool's, a provider's or a route's."""

import hashlib
from dataclasses import dataclass

from corral.gateway.accounts.permissions import AllowedModels
from corral.gateway.fleet.fleet import Fleet
from corral.gateway.fleet.hosted import Hosted
from corral.gateway.fleet.pool import Pool


@dataclass(frozen=True)
class Listing:
    """What a caller can rely on under a name. A route has what all of its members have."""

    name: str
    kind: str
    fingerprint: str
    context_length: int
    can_chat: bool
    can_see: bool
    can_think: bool
    takes_requests: bool
    is_external: bool
    """Whether a prompt may leave for a provider, if only as a fallback."""
    created: int = 0
    parent: str | None = None


def listing_of(models: AllowedModels, name: str) -> Listing | None:
    """Return an allowed name's listing, or None while none of its models is known."""
    fleet, all_models = models.fleet, models.behind(name)
    if not all_models:
        return None
    if name not in fleet.policy.routes:
        return _of_model(fleet, all_models[0])
    drawn = models.behind(name, with_fallbacks=False) or all_models
    members = [_of_model(fleet, model) for model in drawn]
    fingerprints = sorted({member.fingerprint for member in members})
    mixed = hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()[:16]
    return Listing(
        name,
        kind=members[0].kind,
        fingerprint=mixed if len(fingerprints) > 1 else fingerprints[0],
        context_length=min(member.context_length for member in members),
        can_chat=all(member.can_chat for member in members),
        can_see=all(member.can_see for member in members),
        can_think=all(member.can_think for member in members),
        takes_requests=any(map(fleet.takes_requests, all_models)),
        is_external=any(isinstance(model, Hosted) for model in all_models),
        created=max(member.created for member in members),
    )


def _of_model(fleet: Fleet, model: Pool | Hosted) -> Listing:
    if isinstance(model, Hosted):
        chats = model.kind == "generation"  # What else it can do, only its provider knows.
        return Listing(
            model.name,
            model.kind,
            model.fingerprint,
            model.context_length,
            can_chat=chats,
            can_see=chats,
            can_think=chats,
            takes_requests=True,
            is_external=True,
        )
    can_chat = model.model.can_chat
    return Listing(
        model.name,
        model.model.kind,
        model.fingerprint,
        model.context_length,
        can_chat=can_chat,
        can_see=fleet.takes_images(model),
        can_think=can_chat and model.model.builder(with_tools=True).can_think,
        takes_requests=fleet.takes_requests(model),
        is_external=False,
        created=model.created,
        parent=model.base if model.adapter else None,
    )
