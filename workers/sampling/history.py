"""What the choice of a sequence's next token depends on."""

import functools

import numpy as np
from numpy.typing import NDArray

from corral.protocol.wire import Submit
from corral.workers.sampling.grammar import Matcher


class History:
    """A sequence's settings, its tokens so far and its place in its grammar."""

    def __init__(self, submit: Submit, matcher: Matcher | None = None) -> None:
        self.submit = submit
        self.matcher = matcher
        self.tokens = submit.prompt_ids + submit.resume_ids

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.submit.prompt_ids)

    @functools.cached_property
    def logit_bias(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The biased ids and their biases. There may be too many to convert in every step."""
        bias = self.submit.sampling.logit_bias
        return np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)

    def append(self, token_id: int) -> None:
        self.tokens.append(token_id)
        if self.matcher and token_id not in self.submit.stop_ids:
            self.matcher.consume([token_id])
