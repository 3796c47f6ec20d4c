"""Compiles a GPU's kernels and captures its graphs at load, so that no request waits for that."""

import logging

import torch

from corral.errors import first_line
from corral.workers.engines.hf.models.trial import Trial
from corral.workers.engines.hf.runner.dummy_steps import random_prompts, scored_sequences
from corral.workers.engines.hf.runner.graphs import GraphRunner
from corral.workers.engines.hf.runner.packed import PackedRunner, Runner
from corral.workers.engines.hf.scheduling.plan import StepPlan
from corral.workers.engines.hf.scheduling.sequence import Chunk

log = logging.getLogger(__name__)

# Several pages and several of the attention's segments.
_CHECKED_TOKENS = 600
# The cache has taken its memory by then.
_COMPARED_ROWS = 32


def is_needed(device: torch.device) -> bool:
    """Triton's interpreter compiles nothing, and has no graphs."""
    return device.type == "cuda"


def compile_kernels(runner: PackedRunner, step_tokens: int) -> None:
    """Run steps of doubling sizes, which between them launch every variant of every kernel."""
    plan = _one_token(runner)
    for exponent in range(step_tokens.bit_length() + 1):
        runner.run(plan.padded(min(2**exponent, step_tokens), runner.cache.spare_block))


def with_graphs(packed: PackedRunner, trial: Trial, largest: int, running: int) -> Runner:
    """Return a runner that replays graphs, or if they fail, the packed one."""
    cache = packed.cache
    longest_table = min(-(-trial.context // cache.block_size), cache.spare_block)
    try:
        graphs = GraphRunner(packed, largest, min(running, largest) * longest_table)
        graphs.capture(_one_token(packed))
        _check_replays(graphs, packed, trial, running)
    except Exception as error:  # Any layer may do something that a graph cannot hold.
        log.warning("The model runs without CUDA graphs, which failed: %s", first_line(error))
        return packed
    return graphs


def _one_token(runner: PackedRunner) -> StepPlan:
    (sequence,) = scored_sequences([[0]], runner.cache.block_size)
    return StepPlan.of([Chunk.of(sequence, 0, 1)], runner.cache.block_size)


def _check_replays(graphs: GraphRunner, packed: PackedRunner, trial: Trial, running: int) -> None:
    """Compare each graph with the calls that it stands for, on a prompt and on many sequences."""
    block_size = packed.cache.block_size
    length = min(_CHECKED_TOKENS, trial.context, packed.cache.spare_block * block_size)
    (sequence,) = scored_sequences(random_prompts([length], trial.vocab_size), block_size)
    for start in range(0, length, graphs.sizes[-1]):
        chunk = Chunk.of(sequence, start, min(start + graphs.sizes[-1], length))
        packed.run(StepPlan.of([chunk], block_size))
    for size in graphs.sizes:
        prompt = [Chunk.of(sequence, max(length - size, 0), length)]
        # The same tokens once more, each as if it were another sequence's last.
        ends = [length - 7 * number % length for number in range(min(size, running))]
        decoding = [Chunk.of(sequence, end - 1, end) for end in ends]
        for chunks in prompt, decoding:
            plan = StepPlan.of(chunks, block_size)
            padded = plan.padded(size, packed.cache.spare_block)
            rows = torch.linspace(0, len(plan) - 1, _COMPARED_ROWS).long()
            if not trial.is_close(graphs.replay(padded)[rows], packed.run(padded)[rows]):
                raise ArithmeticError(f"a replay of {size} tokens gives other logits")
