"""Works out the settings and the environment of each worker of `corral serve`."""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import Any

from corral.cli.gpus import visible_gpus
from corral.cli.placement import Demand, Gpu, Placement, place
from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.weights import find_weights
from corral.settings import ProfileSettings, WorkerSettings
from corral.workers.engines.base import parse_engine_args

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """How one worker is started, the first time and at every restart."""

    model: str
    settings: WorkerSettings
    env: dict[str, str] = field(default_factory=dict)
    shared_gpus: tuple[Gpu, ...] = ()
    """Its GPUs, if another worker uses any of them."""


def plan_launches(models: list[str], replicas: int, settings: WorkerSettings) -> list[Launch]:
    """Return a launch for each replica of each model, and log on which GPUs it will run."""
    workers, device = models * replicas, settings.engine.device
    visible = visible_gpus() if len(workers) > 1 and _needs_placement(settings) else []
    names = {gpu: f"cuda:{ordinal}" for ordinal, gpu in enumerate(visible)}
    allowed = [gpu for gpu in visible if device in ("auto", "cuda", names[gpu])]
    if not allowed:  # If --device names a GPU that is not here, the worker says so.
        return [Launch(model, settings) for model in workers]

    demands = [_demand(model, settings) for model in models] * replicas
    launches = []
    for model, placement in zip(workers, place(demands, allowed), strict=True):
        launch = _launch(model, settings, placement, visible)
        where = ", ".join(names[gpu] for gpu in placement.gpus)
        if launch.shared_gpus:
            share = parse_engine_args(launch.settings.engine.engine_arg)["gpu_memory_utilization"]
            where += f", shared, with gpu_memory_utilization={share}"
        log.info("A worker for %s goes on %s", model, where)
        launches.append(launch)
    return launches


def _needs_placement(settings: WorkerSettings) -> bool:
    """Return whether the workers may use GPUs, and nothing else chooses which."""
    engine = settings.engine
    if engine.engine == "synthetic" or engine.device in ("cpu", "mps"):
        return False
    given = parse_engine_args(engine.engine_arg)
    return not given.get("device_ids") and given.get("distributed_executor_backend") != "ray"


def _launch(
    model: str, settings: WorkerSettings, placement: Placement, visible: list[Gpu]
) -> Launch:
    """Express a placement as a worker's settings and environment."""
    engine, env = settings.engine, {}
    if len(placement.gpus) < len(visible):
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.id for gpu in placement.gpus)
    if engine.device.startswith("cuda:"):
        engine = replace(engine, device="cuda")  # It is the only GPU that the worker sees.
    given = parse_engine_args(engine.engine_arg)
    if placement.memory_share and "gpu_memory_utilization" not in given:
        # A given cache size wins over the share in both engines. It is set even then, because
        # vLLM checks at its start that the share, by default nearly all of the GPU, is free.
        share = f"gpu_memory_utilization={placement.memory_share}"
        engine = replace(engine, engine_arg=[*engine.engine_arg, share])
    shared_gpus = placement.gpus if placement.memory_share else ()
    return Launch(model, replace(settings, engine=engine), env, shared_gpus)


def _demand(model: str, settings: WorkerSettings) -> Demand:
    given = parse_engine_args(settings.engine.engine_arg)
    shards = math.prod(_parallel_size(given, kind) for kind in ("tensor", "pipeline"))
    copies = math.prod(_parallel_size(given, kind) for kind in ("data", "prefill_context"))
    return Demand(model, shards * copies, _weight_bytes(model, settings.profile) // shards)


def _parallel_size(engine_args: dict[str, Any], kind: str) -> int:
    key = f"{kind}_parallel_size"
    size = engine_args.get(key)
    if size is None:
        return 1
    if type(size) is not int or size < 1:
        raise SetupError(f"--engine-arg {key} is {size}; it must be a whole number of at least 1.")
    return size


def _weight_bytes(model: str, settings: ProfileSettings) -> int:
    """Return the size of a model's weights without downloading them, or 0 if it is unknown."""
    try:
        return find_weights(Checkpoint.open(model, settings)).size
    except SetupError:
        # The worker reports what is wrong, unless its download repairs it.
        return 0
