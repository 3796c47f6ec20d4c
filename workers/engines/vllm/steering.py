"""Corral's sampler inside vLLM's model runner, for the requests that vLLM's cannot serve alike.

vLLM has other random numbers for a seed, and takes resumed output for prompt. Such a request is
sent as greedy, and the token that we choose is made the likeliest.
"""

import secrets
from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from corral.protocol.wire import Submit
from corral.workers.sampling.history import TokenHistory
from corral.workers.sampling.sampler import choose_tokens
from corral.workers.sampling.transfer import upload

# Past these, vLLM's model runner raises, and that ends its engine.
MAX_LOGIT_BIAS = 1024
MAX_STOP_IDS = 128
"""From 0.33 on, vLLM also refuses a request with more."""

# Above any model's logits, and finite, because vLLM may still take a softmax of the row.
_WINNING_LOGIT = 1e9


class Steering(TokenHistory[Any]):
    """A steered request. The processor sets its `tokens` before each step."""

    def __init__(self, submit: Submit, forced: list[int]) -> None:
        super().__init__(submit, [])
        self.forced = forced
        """The tokens to generate, or none if they are to be sampled."""

    @classmethod
    def of(cls, sampling_params: Any) -> "Steering | None":
        encoded = (sampling_params.extra_args or {}).get("corral_steering")
        return encoded and cls(*msgspec.msgpack.decode(encoded, type=tuple[Submit, list[int]]))


def needs_steering(submit: Submit) -> bool:
    """Return whether Corral's sampler must choose this submit's tokens in place of vLLM's."""
    sampling = submit.sampling
    seeded = sampling.seed is not None and not sampling.is_greedy
    penalized = sampling.presence_penalty or sampling.frequency_penalty
    return bool(
        seeded
        or sampling.rules
        or (sampling.cutoffs and not sampling.is_greedy)
        or (submit.resume_ids and penalized)
        or len(sampling.logit_bias) > MAX_LOGIT_BIAS
        or (sampling.min_tokens and len(submit.stop_ids) > MAX_STOP_IDS)
    )


def steer_by_sampling(submit: Submit) -> dict[str, Any]:
    """Return the `extra_args` that make Corral's sampler choose a request's tokens."""
    if submit.sampling.seed is None:
        # Every rank of a tensor-parallel engine must draw the same token. vLLM never sees this.
        submit = replace(submit, sampling=replace(submit.sampling, seed=secrets.randbits(56)))
    return {"corral_steering": msgspec.msgpack.encode((submit, []))}


def steer_through(prompt: list[int], tokens: list[int]) -> dict[str, Any]:
    """Return the `extra_args` that force a request to generate these tokens, to score them."""
    return {"corral_steering": msgspec.msgpack.encode((Submit(prompt, len(tokens)), tokens))}


def steer(logits: Tensor, steered: Mapping[int, Steering]) -> None:
    """Make the token that we choose the likeliest in each of these rows, without a wait."""
    # A prompt that comes in chunks has a row for each, and vLLM uses only the last.
    ready = {row: each for row, each in steered.items() if each.generated >= 0}
    if sampled := {row: each for row, each in ready.items() if not each.forced}:
        rows = upload(list(sampled), logits.device, torch.int64)
        _favor(logits, rows, choose_tokens(logits, sampled)[rows])
    if forced := {row: each for row, each in ready.items() if each.forced}:
        # vLLM may schedule one step more than a request needs.
        tokens = [it.forced[min(it.generated, len(it.forced) - 1)] for it in forced.values()]
        _favor(logits, *upload([list(forced), tokens], logits.device, torch.int64))


def _favor(logits: Tensor, rows: Tensor, tokens: Tensor) -> None:
    logits[rows, tokens] = logits.new_full(rows.shape, _WINNING_LOGIT)
