"""Corral's sampler inside vLLM's engine core, for the requests that vLLM's own cannot serve alike.

vLLM cannot start in the middle of a grammar or of a seed's numbers, and takes resumed output for
prompt. Such a request is sent as greedy, and its logits are replaced by the token that we choose.
"""

import contextlib
import functools
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from corral.errors import InvalidRequest
from corral.protocol.profile import Profile
from corral.protocol.wire import Submit
from corral.workers.sampling.grammar import Grammars
from corral.workers.sampling.history import History
from corral.workers.sampling.sampler import constrain, sample

PROFILE_VARIABLE = "CORRAL_VLLM_PROFILE"
MAX_LOGIT_BIAS = 1024
"""With more entries, vLLM's model runner raises, and that ends its engine."""

Steer = Callable[[list[int], Tensor], Tensor]
"""Takes the tokens that vLLM has generated so far and a row of logits, which it overwrites."""


def needs_steering(submit: Submit) -> bool:
    """Return whether Corral's sampler must choose this submit's tokens in place of vLLM's."""
    sampling = submit.sampling
    seeded = sampling.seed is not None and sampling.temperature > 0
    penalized = sampling.presence_penalty or sampling.frequency_penalty
    return bool(
        submit.grammar
        or seeded
        or sampling.min_tokens
        or (submit.resume_ids and penalized)
        or len(sampling.logit_bias) > MAX_LOGIT_BIAS
    )


def steer_by_sampling(submit: Submit) -> dict[str, Any]:
    """Return the `extra_args` that make Corral's sampler choose a request's tokens."""
    if submit.sampling.seed is None:
        # Every rank of a tensor-parallel engine must draw the same token. vLLM never sees this.
        submit = replace(submit, sampling=replace(submit.sampling, seed=secrets.randbits(56)))
    return {"corral_submit": msgspec.msgpack.encode(submit)}


def steer_through(tokens: list[int]) -> dict[str, Any]:
    """Return the `extra_args` that force a request to generate these tokens, to score them."""
    return {"corral_forced": tokens}


class SteeringFactory:
    """Lives in the engine core, and gives each steered request its `Steer`."""

    def __init__(self, vocab_size: int) -> None:
        profile = msgspec.json.decode(Path(os.environ[PROFILE_VARIABLE]).read_bytes(), type=Profile)
        self._grammars = Grammars(profile, vocab_size)

    def steer_for(self, extra_args: dict[str, Any] | None) -> Steer | None:
        extra_args = extra_args or {}
        if forced := extra_args.get("corral_forced"):
            # vLLM may schedule one step more than a request needs.
            return lambda done, row: _leave_only(forced[min(len(done), len(forced) - 1)], row)
        if encoded := extra_args.get("corral_submit"):
            submit = msgspec.msgpack.decode(encoded, type=Submit)
            history = functools.cache(
                lambda: History(submit, self._grammars.matcher(submit) if submit.grammar else None)
            )
            return lambda done, row: _leave_only(_choose(submit, history, done, row), row)
        return None


def _choose(submit: Submit, history_of: Callable[[], History], done: list[int], row: Tensor) -> int:
    # An exception here would end the engine. Stop instead: the worker checks what was said.
    with contextlib.suppress(InvalidRequest):
        history = history_of()
        for token_id in done[history.generated - len(submit.resume_ids) :]:
            history.append(token_id)
        constrain(row, history)
        if (token := sample(row[None], [history])[0]) is not None:
            return token
    return min(submit.stop_ids, default=0)


def _leave_only(token_id: int, row: Tensor) -> Tensor:
    row.fill_(-torch.inf)
    row[token_id] = 0
    return row
