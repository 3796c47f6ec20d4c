"""A model that a provider runs. It has no workers and no token ids."""

from dataclasses import dataclass

from corral.errors import InvalidRequest
from corral.policy.models import HostedEntry
from corral.policy.routes import Traits
from corral.protocol.profile import Kind

_USUAL_CONTEXT = 128_000


@dataclass(frozen=True)
class Hosted:
    """A name with its entry in the cluster file, fixed for the whole of one request."""

    name: str
    entry: HostedEntry

    @property
    def fingerprint(self) -> str:
        return self.entry.fingerprint

    @property
    def context_length(self) -> int:
        """What clients are told. Only the provider refuses a prompt."""
        return self.entry.max_context or _USUAL_CONTEXT

    @property
    def kind(self) -> Kind:
        """What it is listed as. Most embedders say so in their names."""
        provider = self.entry.provider
        return provider.kind or ("embedding" if "embed" in provider.model.lower() else "generation")

    @property
    def traits(self) -> Traits:
        return Traits(self.name, self.entry.provider.kind, self.fingerprint)

    def check_kind(self, kind: Kind) -> None:
        if self.entry.provider.kind not in (None, kind):
            raise InvalidRequest(f"The model {self.name} is for {self.kind}.", param="model")

    def lacks(self, what: str, param: str = "model") -> InvalidRequest:
        """Return the error for what only a model on Corral's own workers can do."""
        return InvalidRequest(
            f"{self.name} runs at a provider, and {what} needs one of Corral's own models.",
            param=param,
        )
