"""Decides what each step computes: continuous batching, chunked prefill, preemption, drafts."""

import time
from array import array
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from corral.protocol.wire import Load
from corral.workers.engines.hf.scheduling.blocks import BlockPool
from corral.workers.engines.hf.scheduling.plan import StepPlan
from corral.workers.engines.hf.scheduling.sequence import Chunk, Sequence
from corral.workers.engines.hf.scheduling.slots import StateSlots
from corral.workers.fair_queue import FairQueue

# A chat's next turn repeats its prompt, but perhaps not the opening of the answer at its end.
_GENERATION_PROMPT_TOKENS = 8


class Drafting(NamedTuple):
    """How much a step may draft, and what that costs."""

    most_tokens: int
    """For one sequence."""
    overhead: int
    """A step takes as long as this many tokens do, and its own tokens on top."""
    draft_overhead: int = 0
    """The same for each draft, where it needs calls of its own."""
    lost_overlap: float = 0
    """The share by which any draft slows a step, because the next cannot be launched beside it."""
    most_sequences: int = 2**31
    """In a larger step, looking for drafts would take the host more time than they save."""


NO_DRAFTING = Drafting(most_tokens=0, overhead=0)


class Scheduler:
    """Chooses each step's chunks, and gives their sequences blocks of the KV cache.

    Tenants take turns to start. Every sequence must fit in the pool by itself.
    """

    def __init__(
        self,
        pool: BlockPool,
        *,
        max_running: int,
        step_tokens: int,
        reuse_prefixes: bool,
        slots: StateSlots | None = None,
        drafting: Drafting = NO_DRAFTING,
    ) -> None:
        self._pool = pool
        self._slots = slots
        self._drafting = drafting
        self.max_running = max_running
        self._step_tokens = step_tokens
        self._reuse_prefixes = reuse_prefixes
        self._waiting = FairQueue[Sequence]()
        self._preempted: list[Sequence] = []
        """These resume before anything new starts. The oldest is last, and resumes first."""
        self._running: list[Sequence] = []
        self._preemptions = 0
        self._released_ids: list[int] = []
        self.is_full = False
        """Whether the last step left a sequence waiting for a slot or for blocks."""

    @property
    def load(self) -> Load:
        return Load(
            len(self._running), len(self._waiting) + len(self._preempted), self._preemptions
        )

    def add(self, sequence: Sequence) -> None:
        self._waiting.add(sequence.submit.id, sequence.submit.tenant, sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that has finished or is cancelled. Call it between steps."""
        if not self._waiting.remove(sequence.submit.id):
            (self._running if sequence.blocks else self._preempted).remove(sequence)
        self._release(sequence)
        sequence.has_ended = True
        self.is_full = False

    def schedule(self) -> list[Chunk]:
        """Return the next step's chunks, which the caller must then compute.

        The step before may still be choosing its tokens, unless it has a draft.
        """
        chunks: list[Chunk] = []
        budget = self._step_tokens
        preemptions = self._preemptions
        self.is_full = False
        place = 0
        while budget > 0:
            if place == len(self._running) and (
                self._preemptions != preemptions or not self._admit()
            ):
                self.is_full = bool(self._preempted or self._waiting)
                break
            sequence = self._running[place]
            if sequence.pending and sequence.room <= 1:
                place += 1  # The pending token is its last.
            elif self._grow(sequence):
                chunks.append(self._next_chunk(sequence, budget))
                budget -= len(chunks[-1])
                place += 1
            else:
                # The youngest loses least, and is the one sure not to be in this step yet.
                self._preempt(self._running.pop())
        may_draft = self._drafting.most_tokens and len(chunks) <= self._drafting.most_sequences
        if chunks and may_draft and not self.is_full:
            self._add_drafts(chunks, budget)
        return chunks

    def plan(self, chunks: list[Chunk]) -> StepPlan:
        """Return the plan of the chunks that were just scheduled."""
        released_ids, self._released_ids = self._released_ids, []
        return replace(
            StepPlan.of(chunks, self._pool.block_size),
            state_copies=self._slots.take_copies() if self._slots else (),
            released_ids=released_ids,
        )

    def _add_drafts(self, chunks: list[Chunk], budget: int) -> None:
        """Draft the tokens that are likely enough to save more time than they take."""
        drafting, tokens = self._drafting, self._step_tokens - budget
        least_chance = tokens / (tokens + drafting.overhead)
        drafts = {}
        for chunk in chunks:
            limit = min(self._draft_limit(chunk), budget)
            if limit > 0:
                draft = chunk.sequence.lookup.draft(limit, least_chance, chunk.sequence.pending)
                if draft.tokens and draft.gain >= least_chance * drafting.draft_overhead:
                    drafts[chunk] = draft
                    budget -= len(draft.tokens)
        if sum(draft.gain for draft in drafts.values()) < drafting.lost_overlap * len(chunks):
            return
        for chunk, draft in drafts.items():
            if self._grow(chunk.sequence, len(draft.tokens)):
                chunk.add_draft(draft.tokens)
                chunk.sequence.computed = chunk.start

    def _draft_limit(self, chunk: Chunk) -> int:
        if len(chunk) > 1 or not chunk.completes:
            return 0
        sequence = chunk.sequence
        limit = min(self._drafting.most_tokens, sequence.room - sequence.pending - 1)
        if self._slots:  # States are saved only at a block's end, so no draft passes one.
            limit = min(limit, -chunk.end % self._pool.block_size)
        return limit

    def _grow(self, sequence: Sequence, drafted: int = 0) -> bool:
        """Give a sequence blocks for all its tokens. Return False if too few are free."""
        missing = self._pool.blocks_for(sequence.length + drafted) - len(sequence.blocks)
        if missing > 0:
            if (blocks := self._pool.take([], missing)) is None:
                return False
            sequence.blocks.extend(blocks)
        return True

    def _admit(self) -> bool:
        """Start the next preempted or waiting sequence. Return False if none can start."""
        if not (self._preempted or self._waiting) or len(self._running) >= self.max_running:
            return False
        pool, running = self._pool, Counter(each.submit.tenant for each in self._running)
        sequence = self._preempted[-1] if self._preempted else self._waiting.peek(running)
        keys = self._keys(sequence)
        shared = pool.find_prefix(keys[: sequence.reusable // pool.block_size])
        in_common = len(shared) * pool.block_size
        while self._slots and shared and not self._slots.has(keys[len(shared) - 1]):
            shared.pop()
        blocks = pool.take(shared, pool.blocks_for(len(sequence.tokens)) - len(shared))
        if blocks is None:
            return False
        sequence.blocks = array("q", blocks)
        sequence.published = len(shared)
        sequence.computed = len(shared) * pool.block_size
        if self._slots:
            sequence.slot = self._slots.take(keys[len(shared) - 1] if shared else None)
            # Where it parts from an earlier prompt, a third is likely to part too.
            repeated = len(sequence.submit.prompt_ids) - _GENERATION_PROMPT_TOKENS
            places = {in_common, repeated - repeated % pool.block_size}
            sequence.snapshot_places = sorted(
                place
                for place in places
                if sequence.computed < place == sequence.images.chunk_end(place)
            )
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            sequence.queue_seconds = time.monotonic() - sequence.arrived
        self._running.append(
            self._preempted.pop() if self._preempted else self._waiting.pop(running)
        )
        return True

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        if self._slots:
            self._save_states(sequence, self._slots)
        start = sequence.computed
        end = min(start + budget, sequence.length, *sequence.snapshot_places)
        sequence.computed = sequence.images.chunk_end(end) if sequence.images else end
        # Published before they are computed: each layer stores a step's keys before it attends,
        # so sequences that arrive together compute their common prefix once.
        self._publish(sequence)
        return Chunk.of(sequence, start, sequence.computed)

    def _publish(self, sequence: Sequence) -> None:
        full = sequence.computed // self._pool.block_size
        if full <= sequence.published:
            return
        for key in self._keys(sequence)[sequence.published : full]:
            self._pool.publish(sequence.blocks[sequence.published], key)
            sequence.published += 1

    def _save_states(self, sequence: Sequence, slots: StateSlots) -> None:
        """Take the prompt's snapshots, and keep one at the answer's last full block."""
        blocks, rest = divmod(sequence.computed, self._pool.block_size)
        # A step that was launched ahead may have computed a token that was then not chosen.
        if rest or not blocks or sequence.computed > len(sequence.tokens):
            return
        key = self._keys(sequence)[blocks - 1]
        if sequence.computed in sequence.snapshot_places:
            sequence.snapshot_places.remove(sequence.computed)
            slots.save(sequence.slot, key)
        elif sequence.computed > len(sequence.submit.prompt_ids):
            slots.discard(sequence.latest_snapshot)
            # One that was there already is another sequence's to discard.
            sequence.latest_snapshot = key if slots.save(sequence.slot, key) else b""

    def _keys(self, sequence: Sequence) -> list[bytes]:
        if self._reuse_prefixes:
            salt, images = sequence.cache_salt, sequence.submit.images
            self._pool.extend_keys(sequence.block_keys, sequence.tokens, salt, images)
        return sequence.block_keys

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._preempted.append(sequence)
        self._preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._publish(sequence)  # An accepted draft may have filled a block.
            if self._slots:
                self._save_states(sequence, self._slots)
                self._slots.release(sequence.slot)
            self._released_ids.append(sequence.submit.id)
        self._pool.release(sequence.blocks)
        sequence.blocks = array("q")
        sequence.computed = 0
