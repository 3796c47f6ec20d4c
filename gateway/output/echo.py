"""Decodes a prompt that its answers repeat, once for all of them."""

import copy
import itertools
from collections.abc import Sequence

from corral.gateway.output.delta import ScoredToken
from corral.gateway.output.text import Decoder
from corral.gateway.prompt.encoding import Prompt
from corral.model.tokenizer import Tokenizer
from corral.protocol.wire import Logprob


class Echo:
    """A prompt's text, and where each token starts in it. A long one is slow to make."""

    def __init__(self, prompt: Prompt, tokenizer: Tokenizer, *, with_logprobs: bool) -> None:
        bos = tokenizer.bos_ids
        spelt_bos = "".join(map(tokenizer.piece, bos))
        added = len(bos) if prompt.text is not None and not prompt.text.startswith(spelt_bos) else 0
        self._ids, self._decoder = prompt.ids, Decoder(tokenizer)
        pieces = [""] * added + [self._decoder.feed(token_id) for token_id in prompt.ids[added:]]
        self.text = "".join(pieces) if prompt.text is None else prompt.text
        starts = itertools.accumulate(map(len, pieces[:-1]), initial=0)
        self._offsets = [min(start, len(self.text)) for start in starts] if with_logprobs else []

    def decoder(self) -> Decoder:
        """Return a new decoder that has read the prompt."""
        return copy.copy(self._decoder)

    def scored(self, logprobs: Sequence[Logprob]) -> list[ScoredToken]:
        """Return the prompt's tokens, given the log-probabilities of all but the first."""
        scores = zip(self._ids, self._offsets, [None, *logprobs], strict=True)
        return list(itertools.starmap(ScoredToken, scores))
