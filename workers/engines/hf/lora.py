"""The products that LoRA adapters add to a step's linear layers, batched across adapters."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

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
    """Where each layer's outputs are among the product's."""

    def reduce(self, inputs: Tensor, slots: slice) -> Iterator[tuple[Tensor, Tensor, slice]]:
        """Take [adapters, rows, inputs] down. Yield each layer's result, up matrix and columns."""
        reduced = torch.bmm(inputs, self.down[slots].to(inputs.dtype).mT).mul_(self.scales[slots])
        parts = reduced.split_with_sizes([up.shape[1] for up in self.ups], dim=2)
        for part, up, columns in zip(parts, self.ups, self.columns, strict=True):
            yield part, up[slots].to(inputs.dtype), columns

    def rearrange(self, kept: list[slice], added: "Factors | None" = None) -> None:
        """Keep these adapters, and append others."""
        tensors = [self.down, self.scales, *self.ups]
        pieces = [[tensor[part] for part in kept] for tensor in tensors]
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

    def __init__(self, spans: list[Span], device: torch.device) -> None:
        self._spans, self._device = spans, device
        self._groups = list(_grouped(spans, device))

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
        self._spans, self._groups = kept, list(_grouped(kept, self._device))


class _SpanGroup:
    """One span, whose rows are read and written where they are."""

    def __init__(self, span: Span) -> None:
        self.stack = span.stack
        self._slots = slice(span.slot, span.slot + 1)
        self._rows = slice(span.rows.start, span.rows.stop)

    def add(self, factors: Factors, inputs: Tensor, outputs: Tensor) -> None:
        for reduced, up, columns in factors.reduce(inputs[None, self._rows], self._slots):
            outputs[self._rows, columns].addmm_(reduced[0], up[0])


class _PaddedGroup:
    """Scattered rows of neighbouring adapters, padded to one count so that they share a product."""

    def __init__(self, stack: Stack, rows: dict[int, list[int]], device: torch.device) -> None:
        self.stack = stack
        self._slots = slice(min(rows), max(rows) + 1)
        self._width = max(map(len, rows.values()))
        padded: list[int] = []
        real: list[int] = []
        for own in (rows.get(slot, []) for slot in range(min(rows), max(rows) + 1)):
            real += range(len(padded), len(padded) + len(own))
            padded += own + [0] * (self._width - len(own))
        self._padded = torch.tensor(padded, device=device)
        self._real = torch.tensor(real, device=device) if len(real) < len(padded) else None
        self._rows = torch.tensor([padded[place] for place in real], device=device)

    def add(self, factors: Factors, inputs: Tensor, outputs: Tensor) -> None:
        gathered = inputs.index_select(0, self._padded).view(-1, self._width, inputs.shape[1])
        for reduced, up, columns in factors.reduce(gathered, self._slots):
            products = torch.bmm(reduced, up).flatten(0, 1)
            if self._real is not None:
                products = products.index_select(0, self._real)
            outputs[:, columns].index_add_(0, self._rows, products)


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
