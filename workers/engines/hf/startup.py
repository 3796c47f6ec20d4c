"""Builds a runner and a scheduler that fit a model and the machine."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from corral.errors import SetupError, first_line
from corral.model.checkpoint import Checkpoint
from corral.model.processor import load_processor
from corral.settings import WorkerSettings
from corral.workers.engines.device import keep_freed_memory, use_device
from corral.workers.engines.hf.lora.layers import AdaptedLayers
from corral.workers.engines.hf.models.loading import ModelLoader
from corral.workers.engines.hf.models.paths import Path
from corral.workers.engines.hf.models.selection import check_options, prepare_model
from corral.workers.engines.hf.models.trial import Trial
from corral.workers.engines.hf.options import HfOptions
from corral.workers.engines.hf.runner import memory, warmup
from corral.workers.engines.hf.runner.memory import Room
from corral.workers.engines.hf.runner.packed import PackedRunner, Runner
from corral.workers.engines.hf.runner.pipeline import Pipeline
from corral.workers.engines.hf.runner.stock import StockRunner
from corral.workers.engines.hf.scheduling.blocks import BlockPool
from corral.workers.engines.hf.scheduling.scheduler import NO_DRAFTING, Drafting, Scheduler
from corral.workers.engines.hf.vision.encoder import VisionEncoder
from corral.workers.sampling import sampler as torch_sampler

log = logging.getLogger(__name__)

# Up to about here, a step's launches can take longer than its arithmetic.
_GRAPHED_TOKENS = 512


@dataclass(frozen=True)
class Loaded:
    """A loaded model's pipeline and scheduler, and the sizes that they support."""

    pipeline: Pipeline
    scheduler: Scheduler
    context_length: int
    vocab_size: int
    cache_tokens: int
    layers: AdaptedLayers
    spare_bytes: int
    """The memory that the caches and a step leave free."""
    vision: VisionEncoder | None


@torch.no_grad()
def load(
    checkpoint: Checkpoint, settings: WorkerSettings, options: HfOptions, context: int
) -> Loaded:
    """Load the model, choose the fastest runner that is exact for it, and allocate its caches."""
    loader = ModelLoader(checkpoint, settings)
    device, quantize = loader.device, settings.engine.quantize
    check_options(options, device, quantize)
    use_device(device)
    model = loader.load()
    vision = _load_vision(checkpoint, model) if loader.with_vision else None

    with _explaining_failures(checkpoint, device):
        trial, path, layers = prepare_model(model, checkpoint.model, options, context, quantize)
        keep_freed_memory()
        if path:
            room = memory.packed_room(path, trial, options)
        else:
            room = memory.stock_room(model, options)
        asked_context = settings.engine.max_context
        tokens = memory.count_cache_tokens(options, device, room, context, asked_context)
        pool = BlockPool(-(-tokens // options.block_size), options.block_size)
        if path:
            runner = _packed_runner(path, trial, layers, pool, room, options)
        else:
            runner = StockRunner(model, layers)
        spare_bytes = memory.count_spare_bytes(options, device, room, tokens)

    overlaps = path is not None and _overlaps(options, device)
    scheduler = Scheduler(
        pool,
        max_running=room.running,
        step_tokens=room.step_tokens,
        reuse_prefixes=path is not None,
        slots=room.slots,
        drafting=_drafting(options, device, room) if path else NO_DRAFTING,
    )
    return Loaded(
        Pipeline(scheduler, runner, path.sampler if path else torch_sampler, overlaps=overlaps),
        scheduler,
        context_length=min(context, tokens),
        vocab_size=trial.vocab_size,
        cache_tokens=tokens if path else 0,
        layers=layers,
        spare_bytes=spare_bytes,
        vision=vision,
    )


def _load_vision(checkpoint: Checkpoint, model: Any) -> VisionEncoder | None:
    try:
        return VisionEncoder(model, load_processor(checkpoint.folder))
    except SetupError as error:
        log.warning("%s takes only text here, because %s.", checkpoint.model, error)
        return None


def _packed_runner(
    path: Path, trial: Trial, layers: AdaptedLayers, pool: BlockPool, room: Room, options: HfOptions
) -> Runner:
    """Allocate the caches. On a GPU, also compile the kernels and capture the graphs."""
    cache = trial.cache.resized(pool.count, pool.block_size)
    states = trial.states.resized(room.slots.count if room.slots else 0)
    runner = PackedRunner(path.decoder, path.backend, cache, states, trial.device, layers)
    if not (path.has_triton and warmup.is_needed(trial.device)):
        return runner
    log.info("Compiling kernels for the GPU")
    warmup.compile_kernels(runner, room.step_tokens)
    if options.enforce_eager or room.slots:
        return runner
    largest = min(max(room.running, _GRAPHED_TOKENS), room.step_tokens)
    return warmup.with_graphs(runner, trial, largest, room.running)


def _overlaps(options: HfOptions, device: torch.device) -> bool:
    # A CPU computes a step with the cores that would prepare the next.
    return device.type == "cuda" if options.async_scheduling is None else options.async_scheduling


def _drafting(options: HfOptions, device: torch.device, room: Room) -> Drafting:
    """Return what drafts cost on the device.

    A CPU's step is bound by arithmetic after a few tokens, and a GPU's by reading the weights. A
    hybrid's recurrent layers take each sequence with a draft by itself.
    """
    most, is_hybrid = options.draft_tokens, room.slots is not None
    if device.type == "cpu":
        return Drafting(most, overhead=6, draft_overhead=2 if is_hybrid else 0)
    return Drafting(
        most,
        overhead=128,
        draft_overhead=64 if is_hybrid else 0,
        lost_overlap=0.2 if _overlaps(options, device) else 0,
        most_sequences=64,
    )


@contextlib.contextmanager
def _explaining_failures(checkpoint: Checkpoint, device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"Too little memory: {device} cannot hold {checkpoint.model}, its cache and one step. "
            "Lower --max-context, or --engine-arg kv_cache_tokens or max_num_batched_tokens."
        ) from error
    except torch.AcceleratorError as error:  # After one, this process cannot use the device again.
        raise SetupError(
            f"{checkpoint.model} failed on {device}: {first_line(error)}. "
            "Try --engine-arg attention=torch, or --engine vllm."
        ) from error
