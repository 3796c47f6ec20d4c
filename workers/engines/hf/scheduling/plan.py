"""A step as plain arrays, which is all that a runner is told of it."""

import functools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from corral.protocol.wire import Adapter
from corral.workers.engines.hf.scheduling.sequence import Chunk
from corral.workers.engines.hf.scheduling.slots import StateCopy
from corral.workers.engines.hf.vision.prompt import Ints, PromptImages, join_positions


@dataclass(frozen=True, eq=False)
class StepPlan:
    """The chunks of one step. Their tokens are packed into one row after another."""

    block_size: int
    token_ids: Ints
    starts: Ints
    """Each chunk's first position in its sequence."""
    counts: Ints
    """Each chunk's number of tokens."""
    block_tables: Ints
    """The blocks of each chunk's sequence, one table after another."""
    table_starts: Ints
    logit_rows: Ints
    pending_rows: Ints
    """The rows whose tokens only the device knows yet, because the step before chose them."""
    pending_choices: Ints
    """Where each of those is among that step's choices."""

    sequence_ids: list[int]
    adapters: dict[int, Adapter]
    """By the chunk's number, as `images` is."""
    images: dict[int, PromptImages]
    drafted: set[int]
    """The chunks that end in a draft."""
    state_slots: list[int]
    state_copies: Sequence[StateCopy] = ()
    released_ids: Sequence[int] = ()
    """The sequences that have stopped running since the last plan."""
    is_padded: bool = False

    @classmethod
    def of(cls, chunks: list[Chunk], block_size: int) -> "StepPlan":
        token_ids = array("q")
        logit_rows: list[int] = []
        pending: dict[int, int] = {}
        adapters, images, drafted = {}, {}, set()
        for number, chunk in enumerate(chunks):
            sequence, row = chunk.sequence, len(token_ids)
            if sequence.pending_choice is not None:
                pending[row] = sequence.pending_choice
            if sequence.submit.adapter:
                adapters[number] = sequence.submit.adapter
            if sequence.images:
                images[number] = sequence.images
            if chunk.draft:
                drafted.add(number)
            token_ids += chunk.token_ids
            for position in chunk.logit_positions:
                logit_rows.append(row + position - chunk.start)
        tables = [chunk.sequence.blocks for chunk in chunks]
        return cls(
            block_size,
            token_ids=_ints(token_ids),
            starts=_ints([chunk.start for chunk in chunks]),
            counts=_ints([chunk.end - chunk.start for chunk in chunks]),
            block_tables=np.frombuffer(b"".join(tables), np.int64),
            table_starts=offsets(_ints([len(table) for table in tables])),
            logit_rows=_ints(logit_rows),
            pending_rows=_ints(list(pending)),
            pending_choices=_ints(list(pending.values())),
            sequence_ids=[chunk.sequence.submit.id for chunk in chunks],
            adapters=adapters,
            images=images,
            drafted=drafted,
            state_slots=[chunk.sequence.slot for chunk in chunks],
        )

    def __len__(self) -> int:
        return len(self.token_ids)

    def padded(self, size: int, spare_block: int) -> "StepPlan":
        """Return a plan of `size` tokens and logits. The added tokens write to the spare block."""
        added = size - len(self)
        return replace(
            self,
            token_ids=pad(self.token_ids, size),
            starts=pad(self.starts, len(self.starts) + added),
            counts=pad(self.counts, len(self.counts) + added, 1),
            block_tables=np.append(self.block_tables, spare_block),
            table_starts=pad(self.table_starts, len(self.counts) + added, len(self.block_tables)),
            logit_rows=pad(self.logit_rows, size),
            is_padded=True,
        )

    @functools.cached_property
    def first_rows(self) -> Ints:
        return offsets(self.counts)

    @functools.cached_property
    def positions(self) -> Ints:
        """Each token's place in its sequence."""
        positions: Ints = np.repeat(self.starts - self.first_rows, self.counts)
        return positions + np.arange(len(self))

    @property
    def slots(self) -> Ints:
        """Each token's place in the KV cache."""
        return self.slots_at(np.repeat(self.table_starts, self.counts), self.positions)

    def slots_at(self, table_starts: Ints, positions: Ints) -> Ints:
        blocks, places = np.divmod(positions, self.block_size)
        slots: Ints = self.block_tables[table_starts + blocks] * self.block_size + places
        return slots

    def span(self, number: int) -> tuple[int, int]:
        """Return a chunk's first position, and the one after its last."""
        start = int(self.starts[number])
        return start, start + int(self.counts[number])

    def rows(self, number: int) -> range:
        first = int(self.first_rows[number])
        return range(first, first + int(self.counts[number]))

    @property
    def position_ids(self) -> Ints:
        """[1, tokens], or [axes, 1, tokens] where images have positions along several axes."""
        if not self.images:
            return self.positions[None]
        parts = []
        for number in range(len(self.counts)):
            parts.append(self.images.get(number, PromptImages()).positions(*self.span(number)))
        return join_positions(parts)

    def last_visible(self, *, is_sliding: bool) -> Ints:
        """Return the last position that each token attends to. In an image it may be ahead."""
        last = self.positions.copy()
        for number, images in self.images.items():
            last[self.rows(number)] += images.ahead(*self.span(number), is_sliding=is_sliding)
        return last


def offsets(lengths: Ints) -> Ints:
    """Return where each part starts, if parts of these lengths follow one another."""
    ends: Ints = lengths.cumsum()
    return ends - lengths


def pad(values: Ints, length: int, filler: int = 0) -> Ints:
    padded = np.full((length, *values.shape[1:]), filler, np.int64)
    padded[: len(values)] = values
    return padded


def _ints(values: Sequence[int]) -> Ints:
    return np.array(values, np.int64)
