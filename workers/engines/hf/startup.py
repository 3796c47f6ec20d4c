"""Builds a runner and a scheduler that fit a model and the machine."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.processor import load_processor
from corral.settings import WorkerSettings
from corral.workers.engines.device import keep_freed_memory, use_device
from corral.workers.engines.hf.lora.layers import AdaptedLayers
from corral.workers.engines.hf.lora.targets import find_targets, watching_linears
from corral.workers.engines.hf.models.fused import FusedDecoder, can_fuse
from corral.workers.engines.hf.models.loading import ModelLoader
from corral.workers.engines.hf.models.modules import text_modules
from corral.workers.engines.hf.models.projection import (
    Projection,
    exact_kernel,
    int8_kernel,
    replace_linears,
)
from corral.workers.engines.hf.models.trial import PackingTrial
from corral.workers.engines.hf.options import Options
from corral.workers.engines.hf.runner.memory import (
    count_cache_tokens,
    count_slots,
    prefill_bytes,
    usable_bytes,
)
from corral.workers.engines.hf.runner.packed import (
    Decoder,
    PackedRunner,
    Runner,
    StockRunner,
    stock_decoder,
)
from corral.workers.engines.hf.scheduling.blocks import BlockPool
from corral.workers.engines.hf.scheduling.scheduler import NO_DRAFTING, Drafting, Scheduler
from corral.workers.engines.hf.scheduling.slots import StateSlots
from corral.workers.engines.hf.vision.encoder import VisionEncoder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    """A loaded model's runner and scheduler, and the sizes that they support."""

    runner: Runner
    scheduler: Scheduler
    context_length: int
    vocab_size: int
    cache_tokens: int
    layers: AdaptedLayers
    spare_bytes: int
    """The memory that the caches and a step leave free."""
    vision: VisionEncoder | None = None


@dataclass(frozen=True)
class _Room:
    """The memory that is left for the KV cache, and the sequences that it must serve."""

    free_bytes: int
    token_bytes: int
    running: int
    slots: StateSlots | None = None


@torch.no_grad()
def load(
    checkpoint: Checkpoint, settings: WorkerSettings, options: Options, context: int
) -> Loaded:
    """Load the model, choose the fastest runner that is exact for it, and allocate its caches."""
    loader = ModelLoader(checkpoint, settings)
    use_device(loader.device)
    model, device = loader.load(), loader.device
    vision = _load_vision(checkpoint, model) if loader.with_vision else None

    with watching_linears(model) as linears:
        trial = PackingTrial(model, context)
        problem = trial.switch_model()
    if problem:
        log.warning(
            "%s runs on its stock cache, with nothing drafted and unbatched, because %s",
            checkpoint.model,
            problem,
        )
    decoder, projections = None if problem else stock_decoder(model), list[Projection]()
    head, dtype = model.get_output_embeddings(), model.dtype
    if decoder and device.type == "cpu":
        decoder, projections = _prepare_for_cpu(model, trial)
    layers = AdaptedLayers(find_targets(linears, projections), dtype, device)
    linears.clear()  # Or the layers that projections replace would not be freed.
    _pack(projections, settings.engine.quantize, head)
    del head
    keep_freed_memory()

    try:
        loaded = _allocate(
            model, decoder, layers, trial, options, context, settings.engine.max_context
        )
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"Too little memory: {device} cannot hold {checkpoint.model}, its cache and one step. "
            "Lower --max-context, or --engine-arg kv_cache_tokens or max_num_batched_tokens."
        ) from error
    return replace(loaded, vision=vision)


def _load_vision(checkpoint: Checkpoint, model: Any) -> VisionEncoder | None:
    try:
        return VisionEncoder(model, load_processor(checkpoint.folder))
    except SetupError as error:
        log.warning("%s takes only text here, because %s.", checkpoint.model, error)
        return None


def _allocate(
    model: Any,
    decoder: Decoder | None,
    layers: AdaptedLayers,
    trial: PackingTrial,
    options: Options,
    context: int,
    asked: int | None,
) -> Loaded:
    """Size and allocate the caches. Without a decoder, the model runs on its stock cache."""
    device = trial.device
    room = (
        _packed_room(decoder, trial, options, context) if decoder else _stock_room(model, options)
    )
    tokens = count_cache_tokens(options, device, room.free_bytes, room.token_bytes, context, asked)
    pool = BlockPool(-(-tokens // options.block_size), options.block_size)
    runner: Runner
    if decoder:
        cache = trial.cache.resized(pool.count, pool.block_size)
        states = trial.states.resized(room.slots or StateSlots(0, 0))
        runner = PackedRunner(decoder, cache, states, device, layers)
    else:
        runner = StockRunner(model, layers)
    scheduler = Scheduler(
        pool,
        max_running=room.running,
        step_tokens=_step_tokens(options, device),
        reuse_prefixes=bool(decoder),
        slots=room.slots,
        drafting=_drafting(options, device, is_hybrid=bool(room.slots)) if decoder else NO_DRAFTING,
    )
    return Loaded(
        runner,
        scheduler,
        context_length=min(context, tokens),
        vocab_size=trial.vocab_size,
        cache_tokens=tokens if decoder else 0,
        layers=layers,
        spare_bytes=max(room.free_bytes - tokens * room.token_bytes, 0),
    )


def _packed_room(decoder: Decoder, trial: PackingTrial, options: Options, context: int) -> _Room:
    """Return what a hybrid's states, and on CUDA the largest step, leave for the KV cache."""
    device = trial.device
    free, running, slots = usable_bytes(options, device), options.max_num_seqs, None
    if state_bytes := trial.states.bytes_per_slot:
        running, snapshots = count_slots(options, device, free, state_bytes)
        slots = StateSlots(running, snapshots)
        free = max(free - slots.count * state_bytes, 0)
    token_bytes = max(trial.cache.bytes_per_token, 1)
    if device.type == "cuda":
        rehearsed = min(context, options.kv_cache_tokens or max(free // token_bytes, 1))
        runner = PackedRunner(decoder, trial.cache, trial.states, device)
        prefill = prefill_bytes(runner, device, rehearsed, _step_tokens(options, device))
        free = max(free - max(prefill, trial.cache.largest_copy_bytes(rehearsed * running)), 0)
    return _Room(free, token_bytes, running, slots)


def _stock_room(model: PreTrainedModel, options: Options) -> _Room:
    free = usable_bytes(options, model.device)
    return _Room(free, _stock_bytes_per_token(model), options.max_num_seqs)


def _drafting(options: Options, device: torch.device, is_hybrid: bool) -> Drafting:
    """Return what drafts cost on the device.

    A CPU's step is bound by arithmetic after a few tokens, and a GPU's by its many calls. A
    hybrid's recurrent layers take each sequence with a draft by itself.
    """
    overhead, draft_overhead = (6, 2) if device.type == "cpu" else (128, 64)
    return Drafting(options.draft_tokens, overhead, draft_overhead if is_hybrid else 0)


def _step_tokens(options: Options, device: torch.device) -> int:
    # On a CPU a longer step gains no speed, and makes running streams wait.
    return options.max_num_batched_tokens or (512 if device.type == "cpu" else 2048)


def _prepare_for_cpu(model: Any, trial: PackingTrial) -> tuple[Decoder, list[Projection]]:
    """Return the fastest decoder that proves exact, and its projections, not yet packed."""
    if can_fuse(model):
        fused = FusedDecoder(model, trial.windows)
        if not (problem := trial.problem_in_run(fused)):
            del model.get_decoder().layers[:], model.lm_head  # Or the weights would be held twice.
            return fused, fused.projections
        log.warning("The model runs in its stock layers, because when fused %s", problem)
    decoder = stock_decoder(model)
    for_images = set(model.modules()) - text_modules(model)
    return decoder, replace_linears(model, lambda: not trial.problem_in_run(decoder), for_images)


def _pack(projections: list[Projection], quantize: str | None, head: Any) -> None:
    # The output layer is not quantized, because rounding costs most there.
    rounded = [each for each in projections if quantize and head not in each.originals]
    if quantize and not rounded:
        raise SetupError("--quantize cannot replace this model's layers. Leave it out.")
    for projection in projections:
        projection.pack(int8_kernel if projection in rounded else exact_kernel)


def _stock_bytes_per_token(model: PreTrainedModel) -> int:
    """Estimate the stock cache's bytes for each token, as if every layer had attention."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    return int(2 * config.num_hidden_layers * width * model.dtype.itemsize)
