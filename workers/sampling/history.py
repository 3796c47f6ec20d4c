"""What the choice of a sequence's next token depends on."""

import functools
import random
from collections.abc import Sized
from typing import Generic, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from corral.protocol.wire import Sampling, Submit

Tokens = TypeVar("Tokens", bound=Sized)


class History(Generic[Tokens]):
    """A sequence's settings, and its prompt and answer so far as a list, an array or a tensor."""

    bitmask: NDArray[np.uint32] | None = None
    """A bit for each token id, which is zero if a grammar rules that token out."""

    def __init__(self, submit: Submit, tokens: Tokens) -> None:
        self.submit = submit
        self.tokens = tokens

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.submit.prompt_ids)

    @property
    def may_stop(self) -> bool:
        return self.generated >= self.submit.sampling.min_tokens

    @functools.cached_property
    def seed(self) -> int:
        seed = self.submit.sampling.seed
        return random.getrandbits(64) if seed is None else seed

    @functools.cached_property
    def is_penalized(self) -> bool:
        """Whether a setting changes the logits before a token is drawn from them."""
        sampling = self.submit.sampling
        return bool(
            sampling.logit_bias
            or sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.min_tokens
            or sampling.rules
            or sampling.cutoffs
        )

    @property
    def drawing(self) -> Sampling:
        """The settings that are left for the draw, once the penalties have been applied."""
        sampling = self.submit.sampling
        return replace(sampling, top_k=0, top_p=1.0, min_p=0.0) if sampling.cutoffs else sampling

    @functools.cached_property
    def logit_bias(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The biased ids and their biases. There may be too many to convert in every step."""
        bias = self.submit.sampling.logit_bias
        return np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)
