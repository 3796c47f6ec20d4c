"""Puts a model on the C kernels, where they suit it and prove right."""

import logging
from typing import Any

from corral.errors import first_line
from corral.workers.engines.hf.models.cpu_linear import exact_kernel, has_amx
from corral.workers.engines.hf.models.fused import can_fuse
from corral.workers.engines.hf.models.kernel_trial import (
    check_attention,
    check_rows,
    random_tensors,
)
from corral.workers.engines.hf.models.paths import Path, fuse
from corral.workers.engines.hf.models.trial import Trial
from corral.workers.engines.hf.native import kernels

log = logging.getLogger(__name__)


def native_path(model: Any, trial: Trial) -> Path | None:
    """Return fused layers on the C kernels, or None with the model unchanged."""
    if not (can_fuse(model) and kernels.fits(model)):
        return None
    keys, _ = trial.cache.layers[0]
    backend = kernels.NativeBackend(group=trial.attention[0].heads // keys.shape[1])
    try:
        check_attention(backend, trial)
        _check_products(trial)
    except (OSError, ArithmeticError) as error:
        log.warning("The model runs without our kernels for bfloat16: %s", first_line(error))
        return None
    fused = fuse(model, trial, backend, kernels.KERNELS)
    if fused is None:
        return None
    # oneDNN multiplies with AMX's tiles, which do several times the work of our vectors.
    make_kernel = exact_kernel if has_amx() else kernels.linear_kernel
    return Path(fused, backend, fused.projections, make_kernel)


def _check_products(trial: Trial) -> None:
    """The trial of the whole model comes before its weights are packed for these."""
    random = random_tensors(trial)
    rows, weight, bias = random(11, 64), random(100, 64), random(100)
    expected = rows.float() @ weight.float().T + bias
    check_rows(
        kernels.linear_kernel(weight, bias)(rows), expected, "a product differs from torch's"
    )
