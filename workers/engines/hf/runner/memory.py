"""Divides a device's free memory between a step, the KV cache and a hybrid model's states."""

import logging
from array import array
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from corral.errors import SetupError
from corral.protocol.wire import Submit
from corral.settings import AdapterSettings
from corral.workers.engines.device import describe_card, free_bytes, gigabytes
from corral.workers.engines.hf.attention.torch_backend import largest_copy_bytes
from corral.workers.engines.hf.models.paths import Path
from corral.workers.engines.hf.models.trial import Trial
from corral.workers.engines.hf.options import HfOptions
from corral.workers.engines.hf.runner.packed import PackedRunner
from corral.workers.engines.hf.runner.step import SampledStep
from corral.workers.engines.hf.scheduling.plan import StepPlan
from corral.workers.engines.hf.scheduling.sequence import Chunk, Sequence
from corral.workers.engines.hf.scheduling.slots import StateSlots

log = logging.getLogger(__name__)

# A row of logits in float32, and the copies that a grammar's mask makes of it.
_SAMPLING_BYTES_FOR_A_LOGIT = 12


@dataclass
class Room:
    """The memory that is left for the KV cache, and the steps that it must serve."""

    running: int
    step_tokens: int
    free_bytes: int
    token_bytes: int
    step_bytes: int = 0
    """What has been set aside for the largest step."""
    slots: StateSlots | None = None


def choose_batch_sizes(options: HfOptions, device: torch.device) -> tuple[int, int]:
    """Return the most sequences and tokens in a step. On CUDA the defaults are vLLM's."""
    if device.type == "cpu":
        running, tokens = 64, 512  # A longer step gains no speed, and makes running streams wait.
    elif device.type != "cuda":
        running, tokens = 64, 2048
    else:
        card = describe_card(device)
        if card.memory >= 160 * 2**30:
            running, tokens = 1024, 16384
        elif card.memory >= 70 * 2**30 and "A100" not in card.name:
            running, tokens = 1024, 8192
        else:
            running, tokens = 256, 2048
    return options.max_num_seqs or running, options.max_num_batched_tokens or tokens


def packed_room(path: Path, trial: Trial, options: HfOptions) -> Room:
    """Return what a hybrid's states, and on CUDA the largest step, leave for the KV cache."""
    device = trial.device
    running, step_tokens = choose_batch_sizes(options, device)
    token_bytes = max(trial.cache.bytes_per_token, 1)
    room = Room(running, step_tokens, usable_bytes(options, device), token_bytes)
    if state_bytes := trial.states.bytes_per_slot:
        room.running, snapshots = count_slots(running, device, room.free_bytes, state_bytes)
        room.slots = StateSlots(room.running, snapshots)
        room.free_bytes = max(room.free_bytes - room.slots.count * state_bytes, 0)
    if device.type == "cuda":
        fitting = options.kv_cache_tokens or max(room.free_bytes // token_bytes, 1)
        context = min(trial.context, fitting)
        room.step_tokens = min(step_tokens, context * room.running)
        room.step_bytes = _prefill_bytes(path, trial, context, room.step_tokens)
        if not path.has_triton:
            copied = largest_copy_bytes(trial.cache, context * room.running)
            room.step_bytes = max(room.step_bytes, copied)
        room.step_bytes += room.running * trial.vocab_size * _SAMPLING_BYTES_FOR_A_LOGIT
        room.free_bytes = max(room.free_bytes - room.step_bytes, 0)
    return room


def stock_room(model: PreTrainedModel, options: HfOptions) -> Room:
    """Estimate the stock cache's bytes for each token, as if every layer had attention."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    token_bytes = int(2 * config.num_hidden_layers * width * model.dtype.itemsize)
    running, step_tokens = choose_batch_sizes(options, model.device)
    return Room(running, step_tokens, usable_bytes(options, model.device), token_bytes)


def usable_bytes(options: HfOptions, device: torch.device) -> int:
    """Return the free memory, within this worker's share of a CUDA device."""
    if device.type != "cuda":
        return free_bytes(device)
    torch.cuda.empty_cache()  # What the trial used would count as taken.
    share = torch.cuda.mem_get_info(device)[1] * options.gpu_memory_utilization
    return max(min(free_bytes(device), int(share) - torch.cuda.memory_reserved(device)), 0)


def _prefill_bytes(path: Path, trial: Trial, context: int, step_tokens: int) -> int:
    """Score a whole step of the ends of full contexts. Return how much CUDA memory that took."""
    chunks = []
    for left in range(step_tokens, 0, -context):
        start = max(context - left, 0)
        sequence = Sequence(Submit([0] * context, max_tokens=0, score_from=start + 1))
        # The cache is not allocated yet, and the values do not matter.
        sequence.blocks = array("q", [0] * context)
        chunks.append(Chunk.of(sequence, start, context))
    runner = PackedRunner(path.decoder, path.backend, trial.cache, trial.states, trial.device)
    before = torch.cuda.memory_allocated(trial.device)
    torch.cuda.reset_peak_memory_stats(trial.device)
    SampledStep(chunks, runner.run(StepPlan.of(chunks, trial.block_size)), path.sampler).commit()
    torch.cuda.empty_cache()
    return torch.cuda.max_memory_allocated(trial.device) - before


def count_slots(wanted: int, device: torch.device, free: int, size: int) -> tuple[int, int]:
    """Return how many states of this size to keep for running sequences, and for snapshots."""
    # Main memory is shared with everything else that the user runs.
    room = (free // 3 if device.type == "cuda" else min(free // 6, 4 * 2**30)) // size
    running = min(wanted, max(room // 2, 1))
    if running < wanted:
        log.warning("Memory holds the states of %d sequences, so no more run at once", running)
    return running, max(min(room - running, 2 * wanted), 2)


def count_spare_bytes(options: HfOptions, device: torch.device, room: Room, tokens: int) -> int:
    """Return the memory that the caches and a step leave free."""
    spare = room.free_bytes - tokens * room.token_bytes
    if device.type == "cuda":  # The graphs have taken some.
        spare = min(spare, usable_bytes(options, device) - room.step_bytes)
    return max(spare, 0)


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
    options: HfOptions, device: torch.device, room: Room, context: int, asked_context: int | None
) -> int:
    """Return how many tokens the KV cache should hold. Refuse if memory is too short."""
    free, token_bytes = room.free_bytes, room.token_bytes
    if options.kv_cache_tokens:
        tokens, free = options.kv_cache_tokens, free_bytes(device)  # It outranks the share.
    elif device.type == "cuda":
        tokens = min(int(free * 0.8) // token_bytes, context * room.running)
    else:
        wanted = min(max(context, 4 * 2**30 // token_bytes), context * room.running)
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
