"""A path is the layers and kernels on which a packed model runs. These need nothing but torch."""

import logging
from dataclasses import dataclass, field
from typing import Any

import torch

from corral.workers.engines.hf.attention.cpu_backend import CpuBackend
from corral.workers.engines.hf.attention.interface import Backend
from corral.workers.engines.hf.attention.torch_backend import TorchBackend
from corral.workers.engines.hf.models import cpu_kernels
from corral.workers.engines.hf.models.cpu_linear import (
    exact_kernel,
    has_bfloat16_instructions,
)
from corral.workers.engines.hf.models.fused import FusedDecoder, Kernels, can_fuse
from corral.workers.engines.hf.models.modules import text_modules
from corral.workers.engines.hf.models.projection import (
    MakeKernel,
    Projection,
    plain_kernel,
    replace_linears,
)
from corral.workers.engines.hf.models.stock import stock_decoder
from corral.workers.engines.hf.models.trial import Trial
from corral.workers.engines.hf.runner.batch import Decoder
from corral.workers.sampling import sampler as torch_sampler
from corral.workers.sampling.sampler import Sampler

log = logging.getLogger(__name__)


@dataclass
class Path:
    """One way to compute a step, which has passed the trial."""

    decoder: Decoder
    backend: Backend
    projections: list[Projection] = field(default_factory=list)
    """The decoder's, which still hold the stock layers until they are packed."""
    make_kernel: MakeKernel = plain_kernel
    sampler: Sampler = torch_sampler
    has_triton: bool = False


def torch_path(model: Any, trial: Trial, attention: str) -> Path:
    """Return the fastest path with torch's kernels that proves exact."""
    decoder, backend = stock_decoder(model), TorchBackend(trial.device)
    if trial.device.type != "cpu":
        return Path(decoder, backend)
    if attention != "torch":
        backend = CpuBackend(trial.device)
    if trial.dtype == torch.float32:
        if fused := fuse(model, trial, backend, cpu_kernels.KERNELS):
            return Path(fused, backend, fused.projections, exact_kernel)
    elif not (trial.dtype == torch.bfloat16 and has_bfloat16_instructions()):
        return Path(decoder, backend)

    def is_exact() -> bool:
        return not trial.problem_in_run(decoder, backend)

    for_images = set(model.modules()) - text_modules(model)
    return Path(decoder, backend, replace_linears(model, is_exact, for_images), exact_kernel)


def fuse(model: Any, trial: Trial, backend: Backend, kernels: Kernels) -> FusedDecoder | None:
    """Return a fused decoder that has taken over the model's layers, if one proves exact."""
    if not can_fuse(model):
        return None
    fused = FusedDecoder(model, trial.attention, kernels)
    if problem := trial.problem_in_run(fused, backend):
        log.warning("The model runs in its stock layers, because when fused %s", problem)
        return None
    del model.get_decoder().layers[:], model.lm_head  # Or the weights would be held twice.
    return fused
