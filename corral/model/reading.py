"""Reads all that a model is registered with, short of loading its weights."""

from dataclasses import dataclass

from corral.errors import SetupError
from corral.model.adapters import describe_adapters
from corral.model.checkpoint import Checkpoint
from corral.model.identity import engine_sources, weight_sources, with_sources
from corral.model.profile_builder import build_profile
from corral.protocol.profile import Profile
from corral.protocol.wire import Adapter
from corral.settings import ProfileSettings, WorkerSettings


@dataclass(frozen=True)
class ModelFiles:
    """A model's files, and what they make known of it."""

    checkpoint: Checkpoint
    profile: Profile
    """Its revision covers the weights, but no engine's settings."""

    @classmethod
    def read(cls, checkpoint: Checkpoint, settings: ProfileSettings) -> "ModelFiles":
        profile = build_profile(checkpoint, settings)
        weights = weight_sources(checkpoint, with_code=settings.trust_remote_code)
        return cls(checkpoint, with_sources(profile, weights))

    def served_profile(self, settings: WorkerSettings) -> Profile:
        """Return the profile under which a worker with these settings serves the model."""
        return with_sources(self.profile, engine_sources(settings.engine))

    def adapters(self, settings: WorkerSettings) -> tuple[Adapter, ...]:
        """Describe a worker's adapters, or raise why they cannot be served."""
        if self.checkpoint.gguf and settings.adapters.lora:
            raise SetupError("A GGUF file takes no adapters (--lora).")
        adapters = describe_adapters(settings.adapters.lora, self.checkpoint, self.profile)
        if taken := [adapter.name for adapter in adapters if adapter.name in settings.name]:
            raise SetupError(f"{taken[0]} is the name of both the model and an adapter.")
        return adapters


def read_model(model: str, settings: ProfileSettings) -> ModelFiles:
    """Read a model that is given by its hub id or folder, or raise why it cannot be served."""
    return ModelFiles.read(Checkpoint.open(model, settings), settings)
