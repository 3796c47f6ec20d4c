"""Convolutions and linear attention over a cache of states, for one step's packed tokens."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from corral.workers.engines.hf.scheduling.plan import StepPlan
from corral.workers.engines.hf.scheduling.slots import StateCopy
from corral.workers.sampling.transfer import upload

# The work within a block grows with its square, and each block is one pass over the state.
_BLOCK_TOKENS = 64


class StateCache:
    """Holds each recurrent layer's states by slot."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._layers: dict[Hashable, Tensor] = {}

    @property
    def bytes_per_slot(self) -> int:
        return sum(states[0].nbytes for states in self._layers.values())

    def resized(self, slots: int) -> "StateCache":
        """Allocate a cache for the same layers, with this many slots."""
        cache = StateCache(slots)
        for layer, states in self._layers.items():
            cache._layers[layer] = states.new_empty(slots, *states.shape[1:])
        return cache

    def states(self, layer: Hashable, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if layer not in self._layers:
            self._layers[layer] = like.new_zeros(self._slots, *shape)
        return self._layers[layer]

    def make_copies(self, copies: Iterable[StateCopy]) -> None:
        """Make the snapshots and the first states that the scheduler has asked for."""
        for source, target in copies:
            for states in self._layers.values():
                if source is None:
                    states[target].zero_()
                else:
                    states[target] = states[source]


@dataclass(frozen=True)
class _Run:
    """Chunks of one length in neighbouring slots, whose states advance in place in one call."""

    slots: slice
    rows: Tensor
    """Their tokens' places in the packed row, as [chunks, tokens of each]."""
    drafted: int | None
    """The number of its one chunk, if that has a draft."""


class RecurrentBatch:
    """One step's chunks as the recurrent layers see them.

    A state cannot forget a token. So a chunk with a draft leaves its states as they were, until
    `keep` says how much of the draft was right.
    """

    def __init__(self, plan: StepPlan, cache: StateCache, device: torch.device) -> None:
        self._cache = cache
        self._runs = []
        self._deferred: defaultdict[int, list[Callable[[int], None]]] = defaultdict(list)
        cache.make_copies(plan.state_copies)
        for numbers in _neighbours(plan):
            slot = plan.state_slots[numbers[0]]
            rows = upload([plan.rows(number) for number in numbers], device, torch.int64)
            drafted = numbers[0] if numbers[0] in plan.drafted else None
            self._runs.append(_Run(slice(slot, slot + len(numbers)), rows, drafted))

    def keep(self, number: int, count: int) -> None:
        """Advance the states of a chunk with a draft past its first `count` tokens."""
        for advance in self._deferred.pop(number, ()):
            advance(count)

    def convolve(self, conv: nn.Conv1d, inputs: Tensor) -> Tensor:
        """Return the causal, depthwise convolution of [tokens, channels]."""
        taps = conv.weight[:, 0].T.float().contiguous()
        states = self._cache.states(conv, (len(taps) - 1, inputs.shape[1]), inputs)
        outputs = torch.empty_like(inputs)
        for run in self._runs:
            length, state = run.rows.shape[1], states[run.slots]
            window = torch.cat([state, inputs[run.rows]], dim=1)
            total = window[:, :length] * taps[0]
            for shift in range(1, len(taps)):
                total.addcmul_(window[:, shift : shift + length], taps[shift])
            outputs[run.rows] = (total if conv.bias is None else total + conv.bias).type_as(inputs)
            self._advance(run, functools.partial(_slide, state, window), length)
        return outputs

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        delta_rate: Tensor | None = None,
    ) -> Tensor:
        """Return gated linear attention, in float32. Tensors are [tokens, heads, size or 1].

        For each token the state decays, gains the key times the value, and is read by the query.
        With a `delta_rate`, it gains that share of what it does not yet hold for the key.
        """
        states = self._cache.states(layer, (key.shape[1], key.shape[2], value.shape[2]), value)
        outputs = torch.empty_like(value)
        tensors = [query, key, value, log_decay, *([] if delta_rate is None else [delta_rate])]
        for run in self._runs:
            state = states[run.slots].flatten(0, 1)
            is_drafted = run.drafted is not None
            for rows in [run.rows] if is_drafted else run.rows.split(_BLOCK_TOKENS, dim=1):
                block = (tensor[rows].transpose(1, 2).flatten(0, 1) for tensor in tensors)
                output, write = _read_block(state, *block)
                outputs[rows] = output.unflatten(0, (len(rows), -1)).transpose(1, 2)
                self._advance(run, write, rows.shape[1])
        return outputs

    def _advance(self, run: _Run, advance: Callable[[int], None], count: int) -> None:
        if run.drafted is not None:
            self._deferred[run.drafted].append(advance)
        else:
            advance(count)


def _neighbours(plan: StepPlan) -> Iterator[list[int]]:
    """Yield the chunks in runs: single tokens in neighbouring slots together, the others alone."""
    slots, counts = plan.state_slots, plan.counts
    run: list[int] = []
    for number in sorted(range(len(slots)), key=slots.__getitem__):
        is_next = run and slots[number] == slots[run[-1]] + 1
        if run and not (is_next and counts[number] == counts[run[-1]] == 1):
            yield run
            run = []
        run.append(number)
    yield run


def _slide(state: Tensor, window: Tensor, count: int) -> None:
    state.copy_(window[:, count : count + state.shape[1]])


def _read_block(
    state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    delta_rate: Tensor | None = None,
) -> tuple[Tensor, Callable[[int], None]]:
    """Return a block's outputs, and a function that writes its first tokens to the state.

    This is the recurrence unrolled into matrix products. Tensors are [heads, tokens, size or 1].
    """
    # In float64, because only the differences count, and the sum can be large.
    elapsed = log_decay.cumsum(dim=1, dtype=torch.float32 if state.is_mps else torch.float64)
    since_start = elapsed.float().exp()
    between = (elapsed - elapsed.mT).float().exp_().tril_()
    if delta_rate is None:
        recalled = query @ state
    else:
        recalled, held = (torch.cat([query, key], dim=1) @ state).chunk(2, dim=1)
        value = (value - held * since_start) * delta_rate
        if key.shape[1] > 1:  # Each token also corrects what the block's earlier ones wrote.
            overlap = key @ key.mT * between * delta_rate
            value = torch.linalg.solve_triangular(overlap, value, upper=False, unitriangular=True)

    def write(count: int) -> None:
        decayed = key[:, :count] * between[:, count - 1, :count, None]
        state.mul_(since_start[:, count - 1, None]).baddbmm_(decayed.mT, value[:, :count])

    return torch.baddbmm(recalled * since_start, query @ key.mT * between, value), write
