"""Chooses the layers and kernels on which a loaded model runs."""

import importlib.util
import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from corral.errors import SetupError, first_line
from corral.workers.engines.hf.lora.layers import AdaptedLayers
from corral.workers.engines.hf.lora.targets import find_targets, watching_linears
from corral.workers.engines.hf.lora.whole_layers import WholeLayers
from corral.workers.engines.hf.models.cpu_linear import has_bfloat16_instructions, int8_kernel
from corral.workers.engines.hf.models.kernel_trial import problem_with_invariance
from corral.workers.engines.hf.models.paths import Path, torch_path
from corral.workers.engines.hf.models.projection import MakeKernel, Projection, plain_kernel
from corral.workers.engines.hf.models.trial import Trial
from corral.workers.engines.hf.native.path import native_path
from corral.workers.engines.hf.options import HfOptions

log = logging.getLogger(__name__)

# Each holds a projection's weights twice while it works.
_MOST_PACKING_THREADS = 4


def check_options(options: HfOptions, device: torch.device, quantize: str | None) -> None:
    """Refuse kernels that were asked for and cannot run here, whatever the model."""
    if options.attention == "triton":
        if problem := _problem_with_triton(device):
            raise SetupError(f"--engine-arg attention=triton cannot run, because {problem}.")
        if quantize:
            raise SetupError("--quantize has kernels of its own. Leave out attention=triton.")
    if options.batch_invariant and not _wants_triton(options, device):
        raise _no_invariance("it takes the Triton kernels on an NVIDIA GPU")


def prepare_model(
    model: Any, name: str, options: HfOptions, context: int, quantize: str | None
) -> tuple[Trial, Path | None, AdaptedLayers]:
    """Put the model on the fastest path that proves exact. With none, it runs on its own cache."""
    with watching_linears(model) as linears:
        trial = Trial(model, context, options.block_size)
        problem = trial.switch_model()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if problem and options.batch_invariant:
        raise _no_invariance(f"{name} cannot be batched: {problem}")
    if problem:
        log.warning(
            "%s runs on its stock cache, with nothing drafted and unbatched, because %s",
            name,
            problem,
        )
    path = None if problem else _choose_path(model, trial, options)

    projections = path.projections if path else []
    targets = find_targets(linears, projections)
    is_invariant = options.batch_invariant
    head_target = targets.get(linears.get(head, ""))
    whole = WholeLayers(embedding, head_target, trial.dtype, is_invariant=is_invariant)
    layers = AdaptedLayers(targets, whole, trial.dtype, trial.device, is_invariant=is_invariant)
    linears.clear()  # Or the layers that projections replace would not be freed.
    _pack(projections, path.make_kernel if path else plain_kernel, quantize, head, trial.device)
    if path and options.batch_invariant and (problem := problem_with_invariance(path, trial)):
        raise _no_invariance(problem)
    return trial, path, layers


def _pack(
    projections: list[Projection],
    make_kernel: MakeKernel,
    quantize: str | None,
    head: Any,
    device: torch.device,
) -> None:
    # The output layer is not quantized, because rounding costs most there.
    rounded = [each for each in projections if quantize and head not in each.originals]
    if quantize and not rounded:
        raise SetupError("--quantize cannot replace this model's layers. Leave it out.")

    @torch.no_grad()
    def pack(projection: Projection) -> None:
        projection.pack(int8_kernel if projection in rounded else make_kernel)

    if device.type != "cpu":
        for projection in projections:
            pack(projection)
            torch.cuda.empty_cache()  # Or a GPU would hold the joined weights twice for a while.
        return
    # torch lays out a weight on one core, and that is half of a load. The outer filter of warnings
    # is the one that is restored, however the kernels' own filters interleave.
    threads = min(torch.get_num_threads(), _MOST_PACKING_THREADS)
    pool = ThreadPoolExecutor(threads, initializer=torch.init_num_threads)
    with warnings.catch_warnings(action="ignore"), pool:
        list(pool.map(pack, projections))


def _choose_path(model: Any, trial: Trial, options: HfOptions) -> Path:
    if not _wants_triton(options, trial.device):
        native = native_path(model, trial) if _wants_native(options, trial) else None
        return native or torch_path(model, trial, options.attention)
    problem = _problem_with_triton(trial.device)
    if problem is None:
        try:
            from corral.workers.engines.hf.models.triton_path import triton_path

            return triton_path(model, trial, is_invariant=options.batch_invariant)
        except Exception as error:  # Triton also needs a C compiler, and a driver that suits it.
            log.debug("The Triton kernels failed", exc_info=True)
            problem = f"the Triton kernels failed their trial: {first_line(error)}"
    if options.batch_invariant:
        raise _no_invariance(problem)
    log.warning(
        "The model runs on torch's slower kernels, without CUDA graphs, because %s", problem
    )
    return torch_path(model, trial, options.attention)


def _wants_triton(options: HfOptions, device: torch.device) -> bool:
    return options.attention == "triton" or (options.attention == "auto" and device.type == "cuda")


def _wants_native(options: HfOptions, trial: Trial) -> bool:
    is_bfloat16_on_cpu = trial.device.type == "cpu" and trial.dtype == torch.bfloat16
    return options.attention == "auto" and is_bfloat16_on_cpu and has_bfloat16_instructions()


def _problem_with_triton(device: torch.device) -> str | None:
    if not importlib.util.find_spec("triton"):
        return "the package triton is not installed"
    if device.type == "cuda":
        is_old = torch.cuda.get_device_capability(device) < (8, 0)
        return "the GPU is older than Ampere" if is_old else None
    from triton import knobs

    if device.type == "cpu" and knobs.runtime.interpret:
        return None
    return "it needs an NVIDIA GPU, or for tests, a CPU and TRITON_INTERPRET=1"


def _no_invariance(reason: str) -> SetupError:
    return SetupError(
        f"--engine-arg batch_invariant=true cannot be kept, because {reason}. Leave it out."
    )
