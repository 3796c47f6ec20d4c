"""Attention with torch's own kernels. It runs on any device, and is the others' reference."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from corral.workers.engines.hf.attention.interface import Attend, AttentionLayer, KVCache
from corral.workers.engines.hf.scheduling.plan import StepPlan, offsets
from corral.workers.engines.hf.vision.prompt import Ints
from corral.workers.sampling.transfer import upload

# Sequences may share a long prefix, so a group's copy of their keys could outgrow the whole cache.
_MOST_KEYS_IN_GROUP = 2**16
# torch's fused kernels take only head sizes that are a multiple of this.
_SINK_WIDTH = 8


class Group:
    """Chunks that attend in one call, padded to the longest chunk and the longest sequence.

    It copies their keys and values out of the cache.
    """

    def __init__(self, plan: StepPlan, numbers: list[int], device: torch.device) -> None:
        self._plan = plan
        self._upload = functools.partial(upload, device=device, dtype=torch.int64)
        lengths = plan.counts[numbers, None]
        ends = plan.starts[numbers, None] + lengths
        positions = np.arange(ends.max())
        # Padding repeats the row's first slot. A mask cannot hide a NaN in an unwritten one.
        positions = np.where(positions < ends, positions, 0)
        self._slots = self._upload(plan.slots_at(plan.table_starts[numbers, None], positions))

        # For each token, its chunk and its row. A short chunk's padding repeats its last token.
        places = np.arange(lengths.max())
        self._owners, own_places = np.nonzero(places < lengths)
        self.rows = plan.first_rows[numbers][self._owners] + own_places
        padded = offsets(lengths[:, 0])[:, None] + np.minimum(places, lengths - 1)
        self._padded = self._upload(padded)
        self._unpadded = self._upload(np.flatnonzero(places < lengths))
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, layer: AttentionLayer) -> Tensor:
        """Return the attention output. Both it and `query` are [tokens, heads, size]."""
        key, value, mask = self._gather(keys), self._gather(values), self._mask(layer.window, query)
        if layer.sinks is None:
            return self._attend(query, key, value, mask, layer)
        # The sink is one more key, alone on a further axis where the queries hold its score.
        size = query.shape[2]
        query = pad(query, (0, _SINK_WIDTH))
        query[:, :, size] = layer.sinks.float() / layer.scale
        key, value = (pad(each, (0, _SINK_WIDTH, 0, 1)) for each in (key, value))
        key[:, :, -1, size].fill_(1)
        return self._attend(query, key, value, pad(mask, (0, 1)), layer)[..., :-_SINK_WIDTH]

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: AttentionLayer
    ) -> Tensor:
        # Query heads that share a key head are folded into another axis, so no key is copied.
        query = torch.unflatten(query, 1, (key.shape[1], -1))
        chunks, each = self._padded.shape
        sharing = query.shape[2]
        if each == 1:
            return _attention(query, key, value, mask[:, None, None], layer).flatten(1, 2)
        if chunks == 1:
            key, value = (tensor.expand(sharing, -1, -1, -1) for tensor in (key, value))
            output = _attention(query.transpose(0, 2), key, value, mask[None, None], layer)
            return output.transpose(0, 2).flatten(1, 2)
        query = query[self._padded].transpose(1, 2).flatten(2, 3)
        mask = mask[self._padded].repeat_interleave(sharing, dim=1)[:, None]
        output = _attention(query, key, value, mask, layer)
        output = torch.unflatten(output, 2, (each, sharing)).transpose(1, 2).flatten(0, 1)
        return output[self._unpadded].flatten(1, 2)

    def _gather(self, cache: Tensor) -> Tensor:
        rows = cache.index_select(0, self._slots.view(-1))
        return rows.view(*self._slots.shape, *cache.shape[1:]).transpose(1, 2)

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        """Return the additive mask, as [tokens, span]."""
        if window not in self._masks:
            columns = torch.arange(self._slots.shape[1], device=like.device)
            last = self._plan.last_visible(is_sliding=bool(window))
            hidden = columns > self._upload(last[self.rows, None])
            if window:
                hidden |= columns <= self._upload(self._plan.positions[self.rows, None] - window)
            self._masks[window] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._masks[window]


class TorchBackend:
    """Attends for a step's chunks in as few groups as little padding allows."""

    short_group: type[Group] = Group
    few_tokens = 16
    """Padding chunks up to this length to one length is cheaper than a call for each."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def index(self, plan: StepPlan) -> dict[str, Ints]:
        return {}

    def prepare(self, plan: StepPlan, uploaded: Mapping[str, Tensor]) -> Attend:
        groups = list(self._grouped(plan))
        if len(groups) == 1:
            return groups[0].attend

        # Gathering rows is several times as quick as scattering them.
        order = np.concatenate([group.rows for group in groups])
        by_group, by_row = (
            upload(each, self._device, torch.int64) for each in (order, order.argsort())
        )
        sizes = [len(group.rows) for group in groups]

        def attend(query: Tensor, keys: Tensor, values: Tensor, layer: AttentionLayer) -> Tensor:
            queries = query.index_select(0, by_group).split(sizes)
            pairs = zip(groups, queries, strict=True)
            parts = [group.attend(own, keys, values, layer) for group, own in pairs]
            return torch.cat(parts).index_select(0, by_row)

        return attend

    def _grouped(self, plan: StepPlan) -> Iterator[Group]:
        """A group is padded to its longest sequence, so sequences of unlike length stay apart."""
        ends = (plan.starts + plan.counts).tolist()
        alike: list[int] = []
        for number in sorted(range(len(ends)), key=ends.__getitem__, reverse=True):
            if plan.counts[number] > self.few_tokens:
                yield Group(plan, [number], self._device)
                continue
            if alike and not _is_worth_joining(ends[alike[0]], len(alike), ends[number]):
                yield self.short_group(plan, sorted(alike), self._device)
                alike = []
            alike.append(number)
        if alike:
            yield self.short_group(plan, sorted(alike), self._device)


def largest_copy_bytes(cache: KVCache, tokens: int) -> int:
    """Return the most that a group copies of one layer, with this many tokens in a batch."""
    layers = (key[0].nbytes + value[0].nbytes for key, value in cache.layers)
    return min(tokens, _MOST_KEYS_IN_GROUP) * max(layers, default=0)


def _is_worth_joining(longest: int, members: int, length: int) -> bool:
    is_alike = longest - length <= max(length // 2, 64)
    return is_alike and longest * (members + 1) <= _MOST_KEYS_IN_GROUP


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: AttentionLayer
) -> Tensor:
    if layer.softcap is None:
        return scaled_dot_product_attention(query, key, value, mask, scale=layer.scale)
    scores = query @ key.mT * layer.scale
    scores = torch.tanh(scores / layer.softcap) * layer.softcap + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
