"""Decides what each step computes: continuous batching, chunked prefill and preemption."""

from collections import Counter

from corral.protocol.wire import Load
from corral.workers.engines.hf.blocks import BlockPool
from corral.workers.engines.hf.sequence import Chunk, Sequence
from corral.workers.queue import FairQueue


class Scheduler:
    """Chooses each step's chunks, and gives their sequences blocks of the KV cache.

    Tenants take turns to start. Every sequence must fit in the pool by itself.
    """

    def __init__(
        self, pool: BlockPool, *, max_running: int, step_tokens: int, reuse_prefixes: bool
    ) -> None:
        self._pool = pool
        self._max_running = max_running
        self._step_tokens = step_tokens
        self._reuse_prefixes = reuse_prefixes
        self._waiting = FairQueue[Sequence]()
        self._preempted: list[Sequence] = []
        """These resume before anything new starts. The oldest is last, and resumes first."""
        self._running: list[Sequence] = []
        self._preemptions = 0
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
        self.is_full = False

    def schedule(self) -> list[Chunk]:
        """Return the next step's chunks, which the caller must then compute."""
        chunks: list[Chunk] = []
        budget = self._step_tokens
        preemptions, self.is_full = self._preemptions, False
        while budget:
            if len(chunks) < len(self._running):
                if not self._grow(self._running[len(chunks)]):
                    # The youngest loses least, and is the one sure not to be in this step yet.
                    self._preempt(self._running.pop())
                    continue
            elif self._preemptions != preemptions or not self._admit():
                self.is_full = bool(self._preempted or self._waiting)
                break
            chunks.append(self._next_chunk(self._running[len(chunks)], budget))
            budget -= len(chunks[-1])
        return chunks

    def _grow(self, sequence: Sequence) -> bool:
        """Give a sequence blocks for all its tokens. Return False if too few are free."""
        missing = self._pool.blocks_for(len(sequence.tokens)) - len(sequence.blocks)
        if missing:
            if (blocks := self._pool.take([], missing)) is None:
                return False
            sequence.blocks += blocks
        return True

    def _admit(self) -> bool:
        """Start the next preempted or waiting sequence. Return False if none can start."""
        if not (self._preempted or self._waiting) or len(self._running) >= self._max_running:
            return False
        pool, running = self._pool, Counter(each.submit.tenant for each in self._running)
        sequence = self._preempted[-1] if self._preempted else self._waiting.peek(running)
        shared = pool.find_prefix(self._keys(sequence)[: sequence.reusable // pool.block_size])
        blocks = pool.take(shared, pool.blocks_for(len(sequence.tokens)) - len(shared))
        if blocks is None:
            return False
        sequence.blocks = blocks
        sequence.computed = len(shared) * pool.block_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self._running.append(
            self._preempted.pop() if self._preempted else self._waiting.pop(running)
        )
        return True

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        start, size = sequence.computed, self._pool.block_size
        end = sequence.computed = min(start + budget, len(sequence.tokens))
        # Published before they are computed: each layer stores a step's keys before it attends,
        # so sequences that arrive together compute their common prefix once.
        for index, key in enumerate(
            self._keys(sequence)[start // size : end // size], start // size
        ):
            self._pool.publish(sequence.blocks[index], key)
        return Chunk.of(sequence, start, end)

    def _keys(self, sequence: Sequence) -> list[bytes]:
        if self._reuse_prefixes:
            self._pool.extend_keys(sequence.block_keys, sequence.tokens, sequence.submit.cache_salt)
        return sequence.block_keys

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._preempted.append(sequence)
        self._preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self._pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.stock_cache = [], 0, None
