"""Puts a model on the Triton kernels, as far as they prove right on this device."""

import logging
from typing import Any

from corral.errors import first_line
from corral.workers.engines.device import describe_card
from corral.workers.engines.hf.attention.triton_backend import TritonBackend
from corral.workers.engines.hf.models import experts, gpu_kernels
from corral.workers.engines.hf.models.invariance import compile_for_adapters, in_fixed_order
from corral.workers.engines.hf.models.kernel_trial import check_attention, check_sampler
from corral.workers.engines.hf.models.paths import Path, fuse
from corral.workers.engines.hf.models.stock import stock_decoder
from corral.workers.engines.hf.models.trial import Trial
from corral.workers.engines.hf.runner.batch import Decoder
from corral.workers.sampling import triton_sampler

log = logging.getLogger(__name__)


def triton_path(model: Any, trial: Trial, *, is_invariant: bool) -> Path:
    """Return the fastest path that proves exact, or raise and leave the model to torch's."""
    card = describe_card(trial.device)
    backend = TritonBackend(trial.attention, trial.cache, card, is_invariant=is_invariant)
    check_attention(backend, trial)
    check_sampler(triton_sampler, trial)

    _settle_rotation(model, trial.context)
    path = Path(stock_decoder(model), backend, sampler=triton_sampler, has_triton=True)
    if fused := fuse(model, trial, backend, gpu_kernels.KERNELS):
        path.decoder = fused
        path.projections = fused.projections
    elif problem := trial.problem_in_run(path.decoder, backend):
        raise ArithmeticError(problem)
    elif experts.has_plain_experts(model):
        _switch_experts(model, trial, path.decoder, backend)
    if is_invariant:
        path.decoder = in_fixed_order(path.decoder)
        compile_for_adapters(trial.dtype, trial.device)
    return path


def _settle_rotation(model: Any, context: int) -> None:
    """Stop dynamic RoPE from reading positions back, to see if they pass a limit that none does."""
    for module in model.modules():
        if (
            getattr(module, "rope_type", None) == "dynamic"
            and context <= module.original_max_seq_len
        ):
            module.rope_type = "default"


def _switch_experts(model: Any, trial: Trial, decoder: Decoder, backend: TritonBackend) -> None:
    stock = model.config.get_text_config()._experts_implementation
    try:
        experts.check_tiles(trial)
        model.set_experts_implementation(experts.IMPLEMENTATION)
        problem = trial.problem_in_run(decoder, backend)
    except Exception as error:  # Compiling may fail in any way.
        problem = first_line(error)
    if problem:
        log.warning("The model runs its stock experts, because ours failed: %s", problem)
        model.set_experts_implementation(stock)
