"""Builds a runner and a scheduler that fit a model and the machine."""

import logging
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import torch
from transformers import PreTrainedModel

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.settings import WorkerSettings
from corral.workers.engines.base import parse_engine_args
from corral.workers.engines.device import free_bytes, gigabytes, keep_freed_memory
from corral.workers.engines.hf.attention import KVCache
from corral.workers.engines.hf.blocks import BlockPool
from corral.workers.engines.hf.cpu.fused import FusedDecoder, can_fuse
from corral.workers.engines.hf.cpu.linear import (
    Projection,
    exact_kernel,
    int8_kernel,
    replace_linears,
)
from corral.workers.engines.hf.model import ModelLoader
from corral.workers.engines.hf.packing import PackingTrial
from corral.workers.engines.hf.runners import (
    Decoder,
    PackedRunner,
    Runner,
    StockRunner,
    stock_decoder,
)
from corral.workers.engines.hf.scheduler import Scheduler

log = logging.getLogger(__name__)

Positive = Annotated[int, msgspec.Meta(gt=0)]


class Options(msgspec.Struct, frozen=True):
    """The HF engine's --engine-arg keys. Those that vLLM has too have vLLM's names."""

    max_num_seqs: Positive = 64
    max_num_batched_tokens: Positive | None = None
    block_size: Positive = 8
    kv_cache_tokens: Positive | None = None
    gpu_memory_utilization: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1

    @classmethod
    def parse(cls, pairs: list[str], only: tuple[str, ...] = ()) -> "Options":
        arguments, known = parse_engine_args(pairs), only or cls.__struct_fields__
        if unknown := [key for key in arguments if key not in known]:
            raise SetupError(
                f"The hf engine has no --engine-arg {unknown[0]} here. It takes {', '.join(known)}."
            )
        try:
            return msgspec.convert(arguments, cls)
        except msgspec.ValidationError as error:
            raise SetupError(f"--engine-arg: {error}.") from error


@dataclass(frozen=True)
class Loaded:
    """A loaded model's runner and scheduler, and the sizes that they support."""

    runner: Runner
    scheduler: Scheduler
    context_length: int
    vocab_size: int
    cache_tokens: int


@torch.no_grad()
def load(
    checkpoint: Checkpoint, settings: WorkerSettings, options: Options, context: int
) -> Loaded:
    """Load the model, choose the fastest runner that is exact for it, and size the KV cache."""
    loader = ModelLoader(checkpoint, settings)
    model, device = loader.load(), loader.device

    trial = PackingTrial(model, context)
    if problem := trial.switch_model():
        log.warning("%s runs on its stock cache, unbatched, because %s", checkpoint.model, problem)
    config = model.config.get_text_config()
    decoder, projections = stock_decoder(model), list[Projection]()
    head = model.get_output_embeddings()
    if not problem and device.type == "cpu":
        decoder, projections = _prepare_for_cpu(model, trial)
    _pack(projections, settings.engine.quantize, head)
    del head
    keep_freed_memory()

    token_bytes = _stock_bytes_per_token(model) if problem else trial.cache.bytes_per_token
    tokens = _cache_tokens(options, device, token_bytes, context, settings.engine.max_context)
    pool = BlockPool(-(-tokens // options.block_size), options.block_size)
    scheduler = Scheduler(
        pool,
        max_running=options.max_num_seqs,
        # On a CPU a longer step gains no speed, and makes running streams wait.
        step_tokens=options.max_num_batched_tokens or (512 if device.type == "cpu" else 2048),
        reuse_prefixes=not problem,
    )
    runner = (
        StockRunner(model)
        if problem
        else PackedRunner(decoder, KVCache(pool.count, pool.block_size), device)
    )
    return Loaded(
        runner, scheduler, min(context, tokens), config.vocab_size, 0 if problem else tokens
    )


def _prepare_for_cpu(model: Any, trial: PackingTrial) -> tuple[Decoder, list[Projection]]:
    """Return the fastest decoder that proves exact, and its projections, not yet packed."""
    if can_fuse(model):
        fused = FusedDecoder(model, trial.windows)
        if not (problem := trial.problem_in_run(fused)):
            del model.model.layers[:], model.lm_head  # Or the weights would be held twice.
            return fused, fused.projections
        log.warning("The model runs in its stock layers, because when fused %s", problem)
    decoder = stock_decoder(model)
    return decoder, replace_linears(model, lambda: not trial.problem_in_run(decoder))


def _pack(projections: list[Projection], quantize: str | None, head: Any) -> None:
    # The output layer is not quantized, because rounding costs most there.
    rounded = [each for each in projections if quantize and head not in each.originals]
    if quantize and not rounded:
        raise SetupError("--quantize cannot replace this model's layers. Leave it out.")
    for projection in projections:
        projection.pack(int8_kernel if projection in rounded else exact_kernel)


def _cache_tokens(
    options: Options,
    device: torch.device,
    token_bytes: int,
    context: int,
    asked_context: int | None,
) -> int:
    """Return how many tokens the KV cache should hold. Refuse if memory is too short."""
    free = free_bytes(device)
    if options.kv_cache_tokens:
        tokens = options.kv_cache_tokens
    elif device.type == "cuda":
        share = torch.cuda.mem_get_info(device)[1] * options.gpu_memory_utilization
        free = max(min(free, int(share) - torch.cuda.memory_reserved(device)), 0)
        tokens = min(int(free * 0.8) // token_bytes, context * options.max_num_seqs)
    else:
        # Main memory is shared with everything else that the user runs.
        wanted = min(max(context, 4 * 2**30 // token_bytes), context * options.max_num_seqs)
        tokens = min(wanted, max(free // 3 // token_bytes, asked_context or 0))
    needed = max(tokens, asked_context or min(context, 256)) * token_bytes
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


def _stock_bytes_per_token(model: PreTrainedModel) -> int:
    """Estimate the stock cache's bytes for each token, as if every layer had attention."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    return int(2 * config.num_hidden_layers * width * model.dtype.itemsize)
