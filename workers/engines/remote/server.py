"""What the engine asks of a server, whichever kind it is."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from corral.protocol.wire import Logprob, Sampling

Mask = NDArray[np.bool_]
"""For each token id, whether it may come next."""

GREEDY = Sampling(temperature=0)


@dataclass(frozen=True)
class Completion:
    """One request for tokens. An answer may take several, each going on from the last."""

    prompt: list[int]
    max_tokens: int = 1
    sampling: Sampling = GREEDY
    """Its `min_tokens` is not the server's concern."""
    stop_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    cache_salt: str = ""
    is_first: bool = False
    """No earlier request of the sequence has put this prompt in the server's cache."""


@dataclass
class Token:
    """A token from the server."""

    id: int
    logprob: Logprob | None = None
    cached_tokens: int = 0
    """Of the prompt, on the first token of a sequence's first request."""
    queue_seconds: float = 0.0
    """How long its request waited for room in the server's context."""


class RemoteServer(ABC):
    """A running server of one model."""

    kind: str
    source: str
    """The folder, file or hub id of its model, as it lists that."""
    quantization: str = ""
    """How far its weights are rounded, if they are and it says so."""
    context_length: int
    vocab_size: int
    cache_tokens: int = 0
    max_num_seqs: int
    lacks: set[str]
    """The standard features that it does not have."""
    penalizes_answer_alone: bool
    """Whether its presence and frequency penalties leave the prompt out, as Corral's do."""

    @abstractmethod
    async def detokenize(self, token_ids: list[int]) -> str:
        """Return the text of these ids by the server's tokenizer, with its special tokens."""

    @abstractmethod
    async def probe(self) -> None:
        """Have the server generate a token, and note what it turns out to lack."""

    @abstractmethod
    def stream(self, request: Completion) -> AsyncGenerator[Token, None]:
        """Yield at least one token. It may end before a stop id or `max_tokens`, or pass a stop."""

    @abstractmethod
    async def choose(self, request: Completion, allowed: Mask) -> Token:
        """Sample the next token from those allowed."""

    @abstractmethod
    async def embed(self, token_ids: list[int]) -> list[float]:
        """Return the embedding of these ids. Raise `SetupError` if the server's is not usable."""

    async def score(self, request: Completion, start: int) -> list[Token]:
        """Return the prompt's tokens from `start` on, with their log-probabilities.

        This forces one token after the other, which uses the prefix cache.
        """
        prompt = request.prompt
        return [
            await self.force(
                replace(request, prompt=prompt[:at], is_first=request.is_first and at == start),
                prompt[at],
            )
            for at in range(start, len(prompt))
        ]

    async def force(self, request: Completion, token_id: int) -> Token:
        """Have the server take this token next, to learn its log-probability."""
        return await self.choose(request, self.mask_of([token_id]))

    def mask_of(self, token_ids: list[int]) -> Mask:
        mask = np.zeros(self.vocab_size, np.bool_)
        mask[token_ids] = True
        return mask
