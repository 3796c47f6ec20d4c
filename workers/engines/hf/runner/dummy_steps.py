"""Made-up steps, with which the engine tries and measures a model at load."""

import itertools
import random
from array import array
from collections.abc import Iterable

import torch
from torch import Tensor

from corral.protocol.wire import Submit
from corral.workers.engines.hf.runner.packed import PackedRunner
from corral.workers.engines.hf.scheduling.plan import StepPlan
from corral.workers.engines.hf.scheduling.sequence import Chunk, Sequence


def random_prompts(lengths: Iterable[int], vocab_size: int) -> list[list[int]]:
    choose = random.Random(0).choices
    return [choose(range(vocab_size), k=length) for length in lengths]


def scored_sequences(prompts: list[list[int]], block_size: int) -> list[Sequence]:
    """Return sequences that need every token's logits. Each has its own blocks, counted from 0."""
    sequences, blocks = [], itertools.count()
    for slot, prompt in enumerate(prompts):
        sequence = Sequence(Submit(prompt, 1, score_from=1))
        own = list(itertools.islice(blocks, -(-len(prompt) // block_size)))
        sequence.blocks = array("q", reversed(own))  # So that no kernel can count on their order.
        sequence.slot = slot
        sequences.append(sequence)
    return sequences


def logits_in_steps(
    runner: PackedRunner, sequences: list[Sequence], cuts: Iterable[int] = ()
) -> list[Tensor]:
    """Return each sequence's logits. A step ends at each cut, which counts tokens from the end."""
    parts: dict[Sequence, list[Tensor]] = {sequence: [] for sequence in sequences}
    longest = max(sequence.length for sequence in sequences)
    for before, after in itertools.pairwise([longest, *cuts, 0]):
        chunks = []
        for sequence in sequences:
            start, end = max(sequence.length - before, 0), sequence.length - after
            if start < end:
                chunks.append(Chunk.of(sequence, start, end))
        if chunks:
            logits = runner.run(StepPlan.of(chunks, runner.cache.block_size))
            for chunk, own in zip(chunks, logits.split(list(map(len, chunks))), strict=True):
                parts[chunk.sequence].append(own)
    return [torch.cat(own) for own in parts.values()]
