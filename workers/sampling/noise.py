"""The random numbers of a seed: one for each token of the vocabulary, at each place of an answer.

They are numpy's PCG64 stream for `[seed, place]`. Every release and engine must draw the same ones,
or a seeded answer would change when it moves to another worker.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from corral.workers.sampling.transfer import upload

Key = tuple[int, int]
"""A seed, and the number of tokens that the answer has so far."""

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_MODULUS = 2**128


def seeded_uniforms(keys: Sequence[Key], size: int, device: torch.device) -> Tensor:
    """Return a row of `size` float32 numbers in [0, 1) for each key."""
    draw = (
        _draw_in_turn if device.type in ("cpu", "mps") else draw_in_parallel
    )  # No float64 on MPS.
    halves = draw(keys, (size + 1) // 2, device).view(torch.int32)[:, :size]
    # As numpy makes a float: from the top 24 bits of each half, the lower half first.
    return halves.bitwise_right_shift_(8).bitwise_and_(0xFFFFFF).float().mul_(2**-24)


def _draw_in_turn(keys: Sequence[Key], count: int, device: torch.device) -> Tensor:
    rows = np.stack([np.random.PCG64(key).random_raw(count) for key in keys])
    return torch.from_numpy(rows.view(np.int64)).to(device)


def draw_in_parallel(keys: Sequence[Key], count: int, device: torch.device) -> Tensor:
    """Return each generator's first `count` outputs of 64 bits, in a few operations on a device."""
    low, high = _states(keys, count, device)
    # PCG's output: the halves' XOR, rotated right by the top six bits.
    bits, turn = low.bitwise_xor_(high), (high >> 58) & 63
    return (bits >> turn) & ~(-2 << (63 - turn)) | (bits << (-turn & 63))


def _states(keys: Sequence[Key], count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the low and high 64 bits of each generator's next `count` states.

    The generator is linear: state n is `start + stride * sums[n]`, and the sums are the same for
    every seed. In digits of 16 and 32 bits that is a matrix product, which float64 holds exactly.
    """
    terms = []
    for key in keys:
        state = np.random.PCG64(key).state["state"]
        start = state["state"]
        stride = (_MULTIPLIER - 1) * start + state["inc"]
        terms += [start, *(stride << shift for shift in range(0, 128, 16))]
    factors = upload(_digits(terms, "<u4"), device, torch.float64).view(len(keys), -1, 4)
    first, second, third, fourth = (factors.mT @ _sums(count, device)).long().unbind(1)
    carry = (second + (first >> 32)) >> 32
    return first + (second << 32), third + (fourth << 32) + carry


@functools.cache
def _sums(count: int, device: torch.device) -> Tensor:
    """Return a column for each n: a 1, and the digits of the multiplier's first n powers' sum."""
    sums = itertools.accumulate(
        range(count - 1), lambda total, _: (total * _MULTIPLIER + 1) % _MODULUS, initial=1
    )
    columns = np.vstack([np.ones(count), _digits(list(sums), "<u2").T])
    return upload(columns, device, torch.float64)


def _digits(numbers: list[int], digit_type: str) -> np.ndarray:
    """Return a row for each number's lowest 128 bits, with the lowest digit first."""
    data = b"".join((number % _MODULUS).to_bytes(16, "little") for number in numbers)
    return np.frombuffer(data, digit_type).reshape(len(numbers), -1).astype(np.float64)
