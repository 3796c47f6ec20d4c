"""Divides a device's free memory between a step, the KV cache and a hybrid model's states."""

import logging

import torch

from corral.errors import SetupError
from corral.protocol.wire import Submit
from corral.settings import AdapterSettings
from corral.workers.engines.device import free_bytes, gigabytes
from corral.workers.engines.hf.options import Options
from corral.workers.engines.hf.runner.packed import Runner
from corral.workers.engines.hf.runner.step import compute_step
from corral.workers.engines.hf.scheduling.sequence import Chunk, Sequence

log = logging.getLogger(__name__)


def usable_bytes(options: Options, device: torch.device) -> int:
    """Return the free memory, within this worker's share of a CUDA device."""
    if device.type != "cuda":
        return free_bytes(device)
    torch.cuda.empty_cache()  # What the trial used would count as taken.
    share = torch.cuda.mem_get_info(device)[1] * options.gpu_memory_utilization
    return max(min(free_bytes(device), int(share) - torch.cuda.memory_reserved(device)), 0)


def prefill_bytes(runner: Runner, device: torch.device, context: int, step_tokens: int) -> int:
    """Score the end of a full context, and return how much CUDA memory that took."""
    start = max(context - step_tokens, 0)
    sequence = Sequence(Submit([0] * context, max_tokens=0, score_from=start + 1))
    sequence.blocks = [0] * context  # The cache is not allocated yet, and the values do not matter.
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    compute_step(runner, [Chunk.of(sequence, start, context)])
    torch.cuda.empty_cache()
    return torch.cuda.max_memory_allocated(device) - before


def count_slots(options: Options, device: torch.device, free: int, size: int) -> tuple[int, int]:
    """Return how many states of this size to keep for running sequences, and for snapshots."""
    # Main memory is shared with everything else that the user runs.
    room = (free // 3 if device.type == "cuda" else min(free // 6, 4 * 2**30)) // size
    running = min(options.max_num_seqs, max(room // 2, 1))
    if running < options.max_num_seqs:
        log.warning("Memory holds the states of %d sequences, so no more run at once", running)
    return running, max(min(room - running, 2 * options.max_num_seqs), 2)


def count_adapter_bytes(settings: AdapterSettings, device: torch.device, spare: int) -> int:
    """Return the memory for adapters. On CUDA they must leave the steps theirs."""
    room = spare * 3 // 4
    if device.type != "cuda" or room >= settings.max_lora_bytes:
        return settings.max_lora_bytes
    if settings.lora or settings.enable_lora:
        log.warning(
            "The KV cache leaves %s for adapters. For more, lower --engine-arg kv_cache_tokens",
            gigabytes(room),
        )
    return room


def count_cache_tokens(
    options: Options,
    device: torch.device,
    free: int,
    token_bytes: int,
    context: int,
    asked_context: int | None,
) -> int:
    """Return how many tokens the KV cache should hold. Refuse if memory is too short."""
    if options.kv_cache_tokens:
        tokens, free = options.kv_cache_tokens, free_bytes(device)  # It outranks the share.
    elif device.type == "cuda":
        tokens = min(int(free * 0.8) // token_bytes, context * options.max_num_seqs)
    else:
        wanted = min(max(context, 4 * 2**30 // token_bytes), context * options.max_num_seqs)
        tokens = min(wanted, max(free // 3 // token_bytes, asked_context or 0))
    needed = max(tokens, options.block_size, asked_context or min(context, 256)) * token_bytes
    if needed > free:
        raise SetupError(
            f"Too little memory: the KV cache needs {gigabytes(needed)}, and {device} has "
            f"{gigabytes(free)} free. Lower --max-context or --engine-arg kv_cache_tokens."
        )
    if asked_context and tokens < asked_context:
        raise SetupError(
            f"--max-context {asked_context} is more than the KV cache's {tokens} tokens. "
            "Lower it, or raise --engine-arg kv_cache_tokens."
        )
    if tokens < context:
        log.warning("The KV cache holds %d tokens, so that is the context, not %d", tokens, context)
    return tokens
