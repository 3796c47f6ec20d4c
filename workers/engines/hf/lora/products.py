"""The products that LoRA adapters add to a step's linear layers, batched across adapters.

On a CPU, a call costs about as much as one adapter's arithmetic in it, so calls are kept few.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from corral.workers.sampling.transfer import upload

# A longer chunk is worth a product of its own, which needs no copy of its rows.
_FEW_ROWS = 16
# A product may pass over this many idle adapters of a stack, rather than be split in two.
_MOST_IDLE = 2


@dataclass
class Factors:
    """Several adapters' matrices for one product of the model, which may join several layers.

    Each tensor has one entry for each adapter.
    """

    down: Tensor
    """[adapters, the layers' ranks together, inputs]."""
    scales: Tensor
    """[adapters, 1, the layers' ranks together]. Apart, because 16 bits would round them in."""
    ups: list[Tensor]
    """[adapters, rank, outputs] for each layer."""
    columns: list[slice]
    """Where each layer's outputs are among the product's, in order."""

    @functools.cached_property
    def ranks(self) -> list[int]:
        return [up.shape[1] for up in self.ups]

    @functools.cached_property
    def runs(self) -> list[tuple[slice, slice]]:
        """Each run of neighbouring layers, as columns of these layers alone and of the product."""
        runs: list[tuple[slice, slice]] = []
        end = 0
        for columns in self.columns:
            start, end = end, end + columns.stop - columns.start
            if runs and runs[-1][1].stop == columns.start:
                own, before = runs.pop()
                runs.append((slice(own.start, end), slice(before.start, columns.stop)))
            else:
                runs.append((slice(start, end), columns))
        return runs

    def reduce(self, inputs: Tensor, slots: slice | int) -> Iterator[tuple[Tensor, Tensor]]:
        """Take inputs down to the ranks. Return each layer's result, and its up matrices.

        The inputs are [adapters, rows, width], or [rows, width] for a single slot.
        """
        down, scales, *ups = tensors = [self.down, self.scales, *self.ups]
        if slots != slice(0, down.shape[0]):
            down, scales, *ups = (tensor[slots] for tensor in tensors)
        if down.dtype != inputs.dtype:
            down, *ups = (tensor.to(inputs.dtype) for tensor in (down, *ups))
        multiply = torch.mm if isinstance(slots, int) else torch.bmm
        reduced = multiply(inputs, down.mT).mul_(scales)
        parts = reduced.split_with_sizes(self.ranks, dim=-1) if len(ups) > 1 else [reduced]
        return zip(parts, ups, strict=True)

    def move(self, source: int, target: int) -> None:
        """Copy one adapter's entries over another's. This allocates nothing, so it cannot fail."""
        for tensor in (self.down, self.scales, *self.ups):
            tensor[target] = tensor[source]

    def resize(self, kept: int, added: "Factors | None" = None) -> None:
        """Keep this many of the first adapters, and append others."""
        pieces = [[tensor[:kept]] for tensor in (self.down, self.scales, *self.ups)]
        if added:
            for piece, tensor in zip(pieces, [added.down, added.scales, *added.ups], strict=True):
                piece.append(tensor)
        self.down, self.scales, *self.ups = (torch.cat(piece) for piece in pieces)


class Stack:
    """Adapters with the same layers and ranks, held side by side so that they share products."""

    def __init__(self) -> None:
        self.digests: list[str] = []
        """An adapter's place in this list is its slot."""
        self.factors: dict[nn.Module, Factors] = {}


class Span(NamedTuple):
    """Consecutive rows of a step that have one adapter."""

    stack: Stack
    slot: int
    rows: range


class LoraBatch:
    """Knows which rows of a step have which adapter, and adds their products."""

    def __init__(self, spans: list[Span], device: torch.device, *, shares_products: bool) -> None:
        self._device = device
        self._shares_products = shares_products
        self._group(spans)

    def add(self, layer: nn.Module, inputs: Tensor, outputs: Tensor) -> None:
        """Add the adapters' part to a layer's [rows, outputs], in place."""
        for group in self._groups:
            if factors := group.stack.factors.get(layer):
                group.add(factors, inputs, outputs)

    def keep_rows(self, rows: Sequence[int]) -> None:
        """From now on, the layers get only these rows, in this order."""
        owners = {row: span for span in self._spans for row in span.rows}
        kept = [
            owners[row]._replace(rows=range(place, place + 1))
            for place, row in enumerate(rows)
            if row in owners
        ]
        self._group(kept)

    def _group(self, spans: list[Span]) -> None:
        self._spans = spans
        groups = _grouped(spans, self._device) if self._shares_products else map(_SpanGroup, spans)
        self._groups = list(groups)


class _SpanGroup:
    """One span, whose rows are read and written where they are."""

    def __init__(self, span: Span) -> None:
        self.stack = span.stack
        self._slot = span.slot
        self._rows = slice(span.rows.start, span.rows.stop)

    def add(self, factors: Factors, inputs: Tensor, outputs: Tensor) -> None:
        pairs = factors.reduce(inputs[self._rows], self._slot)
        own = outputs[self._rows]
        for (reduced, up), columns in zip(pairs, factors.columns, strict=True):
            own[:, columns].addmm_(reduced, up)


class _PaddedGroup:
    """Scattered rows of neighbouring adapters, padded to one count so that they share a product."""

    def __init__(self, stack: Stack, rows: dict[int, list[int]], device: torch.device) -> None:
        self.stack = stack
        self._slots = slice(min(rows), max(rows) + 1)
        self._width = max(map(len, rows.values()))
        padded: list[int] = []
        places: dict[int, int] = {}
        for own in (rows.get(slot, []) for slot in range(min(rows), max(rows) + 1)):
            places |= zip(own, itertools.count(len(padded)))
            padded += own + [0] * (self._width - len(own))
        self._padded = upload(padded, device, torch.int64)
        # A bag for each row from the first to the last, which holds its product or is empty.
        self._rows = slice(min(places), max(places) + 1)
        self._places = upload([places[row] for row in sorted(places)], device, torch.int64)
        sizes = (int(row in places) for row in range(min(places), max(places)))
        self._bags = upload([*itertools.accumulate(sizes, initial=0)], device, torch.int64)

    def add(self, factors: Factors, inputs: Tensor, outputs: Tensor) -> None:
        gathered = inputs.index_select(0, self._padded).view(-1, self._width, inputs.shape[1])
        products = [torch.bmm(*pair) for pair in factors.reduce(gathered, self._slots)]
        joined = torch.cat(products, dim=2) if len(products) > 1 else products[0]
        # Quicker than index_add_, and what the padding gave reaches no row.
        placed = torch.embedding_bag(joined.flatten(0, 1), self._places, self._bags)[0]
        for own, columns in factors.runs:
            outputs[self._rows, columns].add_(placed[:, own])


def _grouped(spans: list[Span], device: torch.device) -> Iterator[_SpanGroup | _PaddedGroup]:
    """Yield the spans in groups that take one product each."""
    scattered: dict[Stack, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for span in spans:
        if len(span.rows) > _FEW_ROWS or len(spans) == 1:
            yield _SpanGroup(span)
        else:
            scattered[span.stack][span.slot] += span.rows
    for stack, rows in scattered.items():
        alike: dict[int, list[int]] = {}
        for slot in sorted(rows):
            if alike and not _is_worth_joining(alike, slot, len(rows[slot])):
                yield _PaddedGroup(stack, alike, device)
                alike = {}
            alike[slot] = rows[slot]
        yield _PaddedGroup(stack, alike, device)


def _is_worth_joining(group: dict[int, list[int]], slot: int, count: int) -> bool:
    """Return whether a later slot's rows would bring a group little padding."""
    counts = [count, *map(len, group.values())]
    padded = (slot + 1 - min(group)) * max(counts)
    return slot - max(group) - 1 <= _MOST_IDLE and padded <= 2 * sum(counts) + 2 * _FEW_ROWS
