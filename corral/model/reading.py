"""Reads all that a model is registered with, short of loading its weights."""

from dataclasses import dataclass, replace

from corral.errors import SetupError
from corral.model.adapters import describe_adapters
from corral.model.checkpoint import Checkpoint
from corral.model.identity import content_digest
from corral.model.profile_builder import build_profile
from corral.protocol.profile import Profile
from corral.protocol.wire import Adapter
from corral.settings import WorkerSettings


@dataclass(frozen=True)
class ModelFiles:
    """A model's files, and what they make known of it."""

    checkpoint: Checkpoint
    profile: Profile
    content: str
    adapters: tuple[Adapter, ...]


def read_model(model: str, settings: WorkerSettings, same: ModelFiles | None = None) -> ModelFiles:
    """Read a model and its adapters, or raise why they cannot be served.

    `same` is an earlier reading of this model with the same settings of its profile.
    """
    checkpoint = same.checkpoint if same else Checkpoint.open(model, settings.profile)
    profile = same.profile if same else build_profile(checkpoint, settings.profile)
    adapters = describe_adapters(settings.adapters.lora, checkpoint, profile)
    if taken := [adapter.name for adapter in adapters if adapter.name in settings.name]:
        raise SetupError(f"{taken[0]} is the name of both the model and an adapter.")
    if same:
        return replace(same, adapters=adapters)
    content = content_digest(checkpoint, profile, with_code=settings.profile.trust_remote_code)
    return ModelFiles(checkpoint, profile, content, adapters)
