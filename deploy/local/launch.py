"""Works out the settings and the environment of each worker of `corral serve`."""

import logging
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from corral.deploy.local.gpus import visible_gpus
from corral.deploy.local.placement import Gpu, GpuDemand, Placement, place
from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.config import stated_text_config
from corral.model.gguf.metadata import memory_bytes
from corral.model.weights import find_weights
from corral.settings import WEIGHTLESS_ENGINES, WorkerSettings
from corral.workers.engines.base import parse_engine_args
from corral.workers.preloading import Part

log = logging.getLogger(__name__)

# What a worker's process takes beside its weights, without torch and with it.
_LIGHT_WORKER_BYTES, _TORCH_WORKER_BYTES = 200 * 10**6, 10**9


@dataclass(frozen=True)
class WorkerSpec:
    """What is asked of a model's workers, before they are placed."""

    model: str
    settings: WorkerSettings
    least: int = 1
    most: int = 1
    gpus: float | None = None
    """The GPUs for each worker, or a fraction of one. None leaves that to placement."""
    env: dict[str, str] = field(default_factory=dict)

    @property
    def holds_weights(self) -> bool:
        return self.settings.engine.engine not in WEIGHTLESS_ENGINES


@dataclass(frozen=True)
class Imports:
    """What a process can import before it knows which worker it is to be."""

    parts: frozenset[Part]
    trust_remote_code: bool
    """Whether transformers may fetch kernels, which is settled as it is imported."""

    @classmethod
    def covering(cls, workers: Iterable["Imports"]) -> "Imports | None":
        """Return what suits all of these, or if only some trust remote code, all the others."""
        workers = list(workers)
        suited = [each for each in workers if not each.trust_remote_code] or workers
        if not suited:
            return None
        parts = frozenset(part for each in suited for part in each.parts)
        return cls(parts, suited[0].trust_remote_code)

    def suit(self, worker: "Imports | None") -> bool:
        """Return whether a process with these can become a worker, which imports what it lacks."""
        return worker is not None and worker.trust_remote_code == self.trust_remote_code


@dataclass(frozen=True)
class Launch:
    """How one worker is started, the first time and at every restart.

    A running worker is replaced when a field that is compared changes.
    """

    model: str
    settings: WorkerSettings
    env: dict[str, str] = field(default_factory=dict, repr=False)
    gpus: tuple[Gpu, ...] = ()
    gpu_share: float | None = None
    """Its part of each of its GPUs, if another worker uses any of them."""
    memory_bytes: int = field(default=0, compare=False)
    """An estimate of the main memory that it needs."""
    threads: int | None = field(default=None, compare=False)
    """Its part of the cores, unless its settings name a number."""
    imports: Imports | None = field(default=None, compare=False)
    """None if it cannot start from the standby process."""

    @property
    def is_remote(self) -> bool:
        return self.settings.engine.engine == "remote"


def plan_launches(specs: list[WorkerSpec], *, may_change: bool = False) -> list[list[Launch]]:
    """Return a launch for each worker that each model may have, and log on which GPUs it runs.

    A single worker needs no placing, unless the fleet `may_change` and so bring others.
    """
    workers = [
        (index, replica)
        for replica in range(max(spec.most for spec in specs))
        for index, spec in enumerate(specs)
        if replica < spec.most
    ]
    has_company = may_change or len(workers) > 1
    sizes = _sizes_of(specs) if has_company else [_Sizes()] * len(specs)
    visible = visible_gpus() if has_company and any(map(_needs_placement, specs)) else []
    demands = {
        (index, replica): demand
        for index, replica in workers
        if (demand := _demand(specs[index], replica, sizes[index], visible))
    }
    placements = dict(zip(demands, place(list(demands.values()), visible), strict=True))

    threads, launches = _threads_each(specs), [list[Launch]() for _ in specs]
    for index, replica in workers:
        spec, is_gguf = specs[index], sizes[index].is_gguf
        if placement := placements.get((index, replica)):
            launch = _placed(spec, placement, visible, takes_share=not is_gguf)
            # llama.cpp may have been built for no GPU.
            weight_bytes = sizes[index].on_cpu if is_gguf else 0
        else:
            hidden = {"CUDA_VISIBLE_DEVICES": ""} if spec.gpus == 0 else {}
            launch = Launch(spec.model, spec.settings, spec.env | hidden)
            weight_bytes = sizes[index].on_cpu
        own_threads = threads if spec.holds_weights else None
        own_bytes = (
            _TORCH_WORKER_BYTES if spec.holds_weights and not is_gguf else _LIGHT_WORKER_BYTES
        )
        launches[index].append(
            replace(launch, memory_bytes=own_bytes + weight_bytes, threads=own_threads)
        )
    return launches


@dataclass(frozen=True)
class _Sizes:
    """The bytes of a model's weights, or 0 where they are unknown."""

    stored: int = 0
    on_cpu: int = 0
    is_gguf: bool = False
    """If so, both sizes include the cache, which llama.cpp takes whole at its start."""

    @classmethod
    def of(cls, spec: WorkerSpec) -> "_Sizes":
        """Find the sizes without downloading the weights."""
        try:
            checkpoint = Checkpoint.open(spec.model, spec.settings.profile)
            if checkpoint.gguf:
                size = memory_bytes(checkpoint.gguf, spec.settings.engine.max_context)
                return cls(size, size, is_gguf=True)
            stored, config = find_weights(checkpoint).size, stated_text_config(checkpoint)
        except SetupError:
            return cls()  # The worker reports what is wrong, unless its download repairs it.
        is_half = config.get("dtype", config.get("torch_dtype")) in ("float16", "bfloat16")
        is_widened = is_half and spec.settings.engine.dtype in ("auto", "float32")
        return cls(stored, 2 * stored if is_widened else stored)


def _sizes_of(specs: list[WorkerSpec]) -> list[_Sizes]:
    """Return the sizes of each model. A checkpoint is looked up once, as that may ask the hub."""
    known: dict[tuple[object, ...], _Sizes] = {}
    sizes = []
    for spec in specs:
        engine = spec.settings.engine
        key = spec.model, spec.settings.profile.revision, engine.dtype, engine.max_context
        if spec.holds_weights and key not in known:
            known[key] = _Sizes.of(spec)
        sizes.append(known[key] if spec.holds_weights else _Sizes())
    return sizes


def _threads_each(specs: list[WorkerSpec]) -> int | None:
    """Divide the cores among the workers that always run, and two of those that may.

    Workers that each spin on every core slow one another down many times over.
    """
    computing = [spec for spec in specs if spec.holds_weights]
    always, most = sum(spec.least for spec in computing), sum(spec.most for spec in computing)
    workers = min(always + 2, most)
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return max(cores // workers, 1) if workers > 1 else None


def _needs_placement(spec: WorkerSpec) -> bool:
    """Return whether the workers may use GPUs, and nothing else chooses which."""
    engine = spec.settings.engine
    if not spec.holds_weights or engine.device in ("cpu", "mps") or spec.gpus == 0:
        return False
    given = parse_engine_args(engine.engine_arg)
    return not given.get("device_ids") and given.get("distributed_executor_backend") != "ray"


def _demand(spec: WorkerSpec, replica: int, sizes: _Sizes, visible: list[Gpu]) -> GpuDemand | None:
    """Return what a worker needs of the GPUs, or None if it is not placed on any."""
    engine = spec.settings.engine
    allowed = tuple(
        gpu
        for ordinal, gpu in enumerate(visible)
        if engine.device in ("auto", "cuda", f"cuda:{ordinal}")
    )
    # If --device names a GPU that is not here, the worker says so.
    if not (allowed and _needs_placement(spec)):
        return None
    given = parse_engine_args(engine.engine_arg)
    shards = math.prod(_parallel_size(given, kind) for kind in ("tensor", "pipeline"))
    copies = math.prod(_parallel_size(given, kind) for kind in ("data", "prefill_context"))
    if sizes.is_gguf:  # llama.cpp spreads the layers over the GPUs that it sees.
        shards = max(int(spec.gpus or 1), 1)
    return GpuDemand(
        spec.model,
        shards * copies,
        sizes.stored // shards,
        fraction=min(spec.gpus, 1) if spec.gpus else None,
        is_optional=replica >= spec.least,
        allowed=allowed,
    )


def _placed(
    spec: WorkerSpec, placement: Placement, visible: list[Gpu], *, takes_share: bool
) -> Launch:
    """Express a placement as a worker's settings and environment, and log it."""
    engine, env = spec.settings.engine, dict(spec.env)
    if len(placement.gpus) < len(visible):
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.id for gpu in placement.gpus)
    if engine.device.startswith("cuda:"):
        engine = replace(engine, device="cuda")  # It is the only GPU that the worker sees.
    where = ", ".join(f"cuda:{visible.index(gpu)}" for gpu in placement.gpus)
    if placement.memory_share and takes_share:
        share = parse_engine_args(engine.engine_arg).get("gpu_memory_utilization")
        if share is None:
            # A given cache size wins over the share in both engines. It is set even then, because
            # vLLM checks at its start that the share, by default nearly all of the GPU, is free.
            share = placement.memory_share
            arguments = [*engine.engine_arg, f"gpu_memory_utilization={share}"]
            engine = replace(engine, engine_arg=arguments)
        where += f", shared, with gpu_memory_utilization={share}"
    log.info("A worker for %s goes on %s", spec.model, where)
    settings = replace(spec.settings, engine=engine)
    return Launch(spec.model, settings, env, placement.gpus, placement.memory_share)


def _parallel_size(engine_args: dict[str, Any], kind: str) -> int:
    key = f"{kind}_parallel_size"
    size = engine_args.get(key)
    if size is None:
        return 1
    if type(size) is not int or size < 1:
        raise SetupError(f"--engine-arg {key} is {size}; it must be a whole number of at least 1.")
    return size
