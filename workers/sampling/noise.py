"""The random numbers of a seed: one for each token of the vocabulary, at each place of an answer.

They come from SplitMix64, whose nth output is a hash of its key plus n steps. So no number depends
on another, and every engine and device draws the same ones. An answer needs that to go on unchanged
at another worker.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from corral.workers.sampling.history import TokenHistory

# As signed numbers, because torch has little arithmetic for unsigned ones.
STEP = 0x9E3779B97F4A7C15 - 2**64
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64


def noise_keys(histories: Sequence[TokenHistory[Any]]) -> NDArray[np.int64]:
    """Return the key of each sequence's next token, from its seed and its answer's length."""
    seeds = np.array([each.seed % 2**64 for each in histories], np.uint64).view(np.int64)
    places = np.array([each.generated for each in histories], np.int64)
    keys: NDArray[np.int64] = _hash(_hash(seeds) + places * STEP)
    return keys


def uniforms(keys: Tensor, size: int) -> Tensor:
    """Return a row of `size` float32 numbers between 0 and 1 for each key."""
    bits: Tensor = _hash(keys[:, None] + _steps(size, keys.device))
    bits >>= 41
    bits &= 2**23 - 1
    return bits.float().add_(0.5).mul_(2**-23)


def _hash(numbers: Any) -> Any:
    """Mix the bits of an array or a tensor in place.

    SplitMix64's last round is left out, as it changes none of the 31 highest bits.
    """
    for shift, multiplier in ((30, FIRST_MULTIPLIER), (27, SECOND_MULTIPLIER)):
        shifted = numbers >> shift
        shifted &= 2 ** (64 - shift) - 1  # A signed shift brings in copies of the sign.
        numbers ^= shifted
        numbers *= multiplier
    return numbers


@functools.cache
def _steps(size: int, device: torch.device) -> Tensor:
    return torch.arange(1, size + 1, device=device) * STEP
