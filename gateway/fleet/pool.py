"""A model's name, with the revision and the context that its workers offer."""

from dataclasses import dataclass

from corral.errors import ContextLengthExceeded, InvalidRequest, Unavailable
from corral.gateway.prompt.model import Model, Parts
from corral.model.windows import WINDOW
from corral.policy.routes import Traits
from corral.protocol.membership import fingerprint
from corral.protocol.profile import Kind
from corral.protocol.wire import Adapter

_USES: dict[Kind, str] = {
    "generation": "generates text, not {wanted}",
    "embedding": "makes embeddings; use /v1/embeddings",
    "rerank": "ranks documents; use /v1/rerank",
    "transcription": "transcribes recordings; use /v1/audio/transcriptions",
}
_WANTED = {"embedding": "embeddings", "rerank": "scores", "transcription": "transcripts"}


@dataclass(frozen=True)
class Pool:
    """A model name with its revision and context length, fixed for the whole of one request."""

    name: str
    model: Model
    context_length: int
    created: int
    base: str
    """The name under which its workers register. Only an adapter's differs from its own."""
    adapter: Adapter | None = None

    @property
    def fingerprint(self) -> str:
        """What its answers come from: its revision, and the digest of its adapter if it has one."""
        return fingerprint(self.model.revision, self.adapter)

    @property
    def traits(self) -> Traits:
        return Traits(self.name, self.model.kind, self.fingerprint)

    def check_kind(self, kind: Kind) -> None:
        """Refuse a request for another kind of model."""
        if kind != self.model.kind:
            use = _USES[self.model.kind].format(wanted=_WANTED.get(kind))
            if (kind, self.model.kind) == ("rerank", "generation"):
                use += ". If it is a reranker, serve a copy that CrossEncoder has saved"
            raise InvalidRequest(f"The model {self.name} {use}.", param="model")

    def gather(self, parts: Parts, param: str | None = None) -> list[int]:
        """Return a prompt's ids. Refuse one that is far too long, without reading all of it.

        One that is only somewhat too long is left to `check_room`, which gives its exact size.
        """
        ids: list[int] = []
        for part in parts:
            if len(ids) > 2 * self.context_length + WINDOW:
                raise ContextLengthExceeded(
                    f"{param or 'The prompt'} has at least {len(ids)} tokens: the maximum context "
                    f"length of {self.name} is {self.context_length} tokens. Shorten it.",
                    param=param,
                )
            ids += part
        return ids

    def check_room(self, prompt_tokens: int, needed: int) -> None:
        """Refuse a prompt that leaves fewer than `needed` tokens of the context."""
        if prompt_tokens + needed > self.context_length:
            raise ContextLengthExceeded(
                f"The prompt has {prompt_tokens} tokens, which leaves no room for an answer: the "
                f"maximum context length of {self.name} is {self.context_length} tokens. "
                "Shorten it."
            )

    def unavailable(self) -> Unavailable:
        """Return the error for a request that finds no ready worker."""
        return Unavailable(f"{self.name} has no ready worker. `corral status` shows the fleet.")
